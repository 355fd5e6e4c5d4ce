//! The Helm chart.

mod budget;
mod cni_files;
mod kubelet;
mod life;
mod modes;
mod pools;
mod release;
mod taint;
mod values;
