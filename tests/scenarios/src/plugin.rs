//! `kubectl tidegate` on the two-node cluster.

use anyhow::Result;
use tidegate_lab::Plugin;

use crate::Lab;

impl Lab {
    /// The lab needs an API server of its own, which this restarts.
    pub fn install_plugin(&mut self) -> Result<Plugin> {
        let mut plugin = Plugin::install(self.api()?)?;
        let pods = plugin.serve(&self.cluster, &self.agents)?;
        self.api()?.apply(&pods)?;
        Ok(plugin)
    }
}
