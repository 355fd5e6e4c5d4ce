//! The Helm chart.

mod budget;
mod kubelet;
mod life;
mod release;
mod taint;
