//! What the kernel says of a process that the benchmark started.

use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

/// Of the times in `/proc/PID/stat`, on every architecture that Tidegate runs on.
const TICK: Duration = Duration::from_millis(10);
const QUIET_WINDOW: Duration = Duration::from_millis(200);
const LONGEST_WORK: Duration = Duration::from_secs(900);

#[derive(Clone, Copy)]
pub struct Process(pub u32);

impl Process {
    pub fn signal(self, signal: Signal) -> Result<()> {
        Ok(kill(self.pid(), signal)?)
    }

    pub fn peak_mib(self) -> Result<f64> {
        self.mib("VmHWM:")
    }

    pub fn resident_mib(self) -> Result<f64> {
        self.mib("VmRSS:")
    }

    pub fn reset_peak(self) -> Result<()> {
        Ok(fs::write(format!("/proc/{}/clear_refs", self.0), "5")?)
    }

    fn mib(self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0))?;
        let size = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
        Ok(size.context("the process has ended")?.trim().parse::<f64>()? / 1024.0)
    }

    /// The highest peak among the children that run now.
    pub fn child_peak_mib(self) -> f64 {
        // Between `vfork` and `exec` a child shows its parent's memory.
        let program = |process: Self| fs::read_link(format!("/proc/{}/exe", process.0)).ok();
        let children = self.children().filter(|&child| program(child) != program(self));
        children.filter_map(|child| child.peak_mib().ok()).fold(0.0, f64::max)
    }

    /// With that of its children, running or ended.
    pub fn cpu_time(self) -> Result<Duration> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0))?;
        let after_name = stat.rsplit_once(") ").context("its stat has no name")?.1;
        // `cutime` and `cstime`.
        let ended = after_name.split(' ').skip(13).take(2).map(str::parse::<u32>).sum::<Result<u32, _>>()?;
        let running: Duration = self.children().filter_map(|child| child.cpu_time().ok()).sum();
        Ok(Duration::from(clock_getcpuclockid(self.pid())?.now()?) + TICK * ended + running)
    }

    /// Returns once it has next to nothing to do.
    pub fn wait_until_quiet(self) -> Result<()> {
        let start = Instant::now();
        loop {
            let before = self.cpu_time()?;
            thread::sleep(QUIET_WINDOW);
            if self.cpu_time()?.abs_diff(before) < QUIET_WINDOW / 20 && self.children().next().is_none() {
                return Ok(());
            }
            ensure!(start.elapsed() < LONGEST_WORK, "still busy after {LONGEST_WORK:?}");
        }
    }

    fn children(self) -> impl Iterator<Item = Self> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.0)).into_iter().flatten().flatten();
        let lists = threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
        lists.flat_map(|list| Vec::from_iter(list.split_whitespace().flat_map(str::parse).map(Self)))
    }

    fn pid(self) -> Pid {
        Pid::from_raw(self.0.cast_signed())
    }
}

#[test]
fn the_work_of_ended_children_counts() {
    let script = "head -c 50000000 /dev/zero | md5sum >/dev/null; exec sleep 60";
    let mut child = std::process::Command::new("sh").args(["-c", script]).spawn().unwrap();
    let process = Process(child.id());
    let spent = process.wait_until_quiet().and_then(|()| process.cpu_time());
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(spent.unwrap() >= 2 * TICK);
}
