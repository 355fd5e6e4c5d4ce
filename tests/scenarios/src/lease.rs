//! A lab's API server. One that holds nothing but the lab's own objects goes on to a later lab.

use std::sync::{Arc, Mutex, Weak};

use anyhow::Result;
use serde_json::Value;
use tidegate_lab::{ApiServer, Cluster};

use crate::objects::{changed, nodes, removed};

type Spares = Mutex<Vec<ApiServer>>;

/// The leases keep the spares alive, so no server or file outlasts the last of them.
static SPARES: Mutex<Weak<Spares>> = Mutex::new(Weak::new());

pub struct Lease {
    /// Gone only while the lease is dropped.
    server: Option<ApiServer>,
    published: Vec<Value>,
    /// Nobody has done more to the server than to publish.
    pub is_reusable: bool,
    spares: Arc<Spares>,
}

impl Lease {
    /// A running server that has the nodes. With `is_shared` it may be an earlier lab's, and have its namespaces.
    pub fn new(cluster: &Cluster, is_shared: bool) -> Result<Self> {
        let spares = {
            let mut known = SPARES.lock().expect("no holder panics");
            let spares = known.upgrade().unwrap_or_default();
            *known = Arc::downgrade(&spares);
            spares
        };
        let spare = if is_shared { spares.lock().expect("no holder panics").pop() } else { None };
        let server = match spare {
            Some(server) => server.plug_into(cluster).map(|()| server)?,
            None => {
                let mut server = ApiServer::new(cluster)?;
                server.start().map(|()| server)?
            }
        };
        server.create(&nodes())?;
        Ok(Self { server: Some(server), published: nodes().into(), is_reusable: is_shared, spares })
    }

    pub fn server(&self) -> &ApiServer {
        self.server.as_ref().expect("the lease is not dropped")
    }

    pub fn server_mut(&mut self) -> &mut ApiServer {
        self.server.as_mut().expect("the lease is not dropped")
    }

    /// Makes the server's objects these.
    pub fn publish(&mut self, objects: &[Value]) -> Result<()> {
        // A failure leaves objects that `published` does not list.
        let was_reusable = std::mem::take(&mut self.is_reusable);
        let mut removed = removed(&self.published, objects);
        // With no controller manager, a deleted namespace would be stuck terminating.
        removed.retain(|object| object["kind"] != "Namespace");
        self.server().delete(&removed)?;
        let is_ending = |object: &Value| object["metadata"]["deletionTimestamp"].is_string();
        let (ending, changed): (Vec<_>, Vec<_>) =
            changed(&self.published, objects).into_iter().partition(is_ending);
        self.server().begin_deleting(&ending)?;
        self.server().apply(&changed)?;
        (self.published, self.is_reusable) = (objects.into(), was_reusable);
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.is_reusable && self.publish(&[]).and_then(|()| self.server_mut().unplug()).is_ok() {
            self.spares.lock().expect("no holder panics").extend(self.server.take());
        }
    }
}
