//! What is on the node's interfaces, ours or not, for commands that look once.

use std::pin::pin;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use rtnetlink::Handle;
use rtnetlink::packet_route::link::{LinkAttribute, LinkXdp};
use rtnetlink::packet_route::tc::{TcAttribute, TcFilterBpfOption, TcHandle, TcMessage, TcOption};
use tidegate_common::InterfaceIndex;
use tokio::runtime::Runtime;

use super::Topology;

pub struct Survey {
    handle: Handle,
    runtime: Runtime,
}

/// A tc filter of a clsact or ingress qdisc.
pub enum Filter {
    /// With the program's id.
    Program(u32),
    /// With its kind.
    Other(String),
}

impl Survey {
    pub fn new() -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (connection, handle, _) = runtime
            .block_on(async { rtnetlink::new_connection() })
            .context("cannot open a netlink socket")?;
        runtime.spawn(connection);
        Ok(Self { handle, runtime })
    }

    /// As an agent that has no Node object would see it.
    pub fn topology(&self, uplinks: &[String]) -> Result<Topology> {
        let network = super::netlink::look()?;
        Ok(Topology::default().next(&network, uplinks, &[]))
    }

    /// The ids of the device's XDP programs.
    pub fn xdp_programs(&self, index: InterfaceIndex) -> Result<Vec<u32>> {
        let mut links = pin!(self.handle.link().get().match_index(index.id).execute());
        let link = self.runtime.block_on(links.try_next())?.context("the interface is gone")?;
        let details = link.attributes.into_iter().flat_map(|attribute| match attribute {
            LinkAttribute::Xdp(details) => details,
            _ => Vec::new(),
        });
        let ids = details.filter_map(|detail| match detail {
            LinkXdp::DrvProgId(id) | LinkXdp::SkbProgId(id) | LinkXdp::HwProgId(id) => Some(id),
            _ => None,
        });
        Ok(ids.collect())
    }

    /// The device's filters, of both directions.
    pub fn filters(&self, index: InterfaceIndex) -> Result<Vec<Filter>> {
        let request = || self.handle.traffic_filter(index.id as i32).get();
        let mut filters = Vec::new();
        for request in [request().ingress(), request().egress()] {
            let messages: Vec<TcMessage> = self.runtime.block_on(request.execute().try_collect())?;
            filters.extend(messages.iter().filter_map(filter));
        }
        Ok(filters)
    }

    /// Removes the qdisc unless it has a filter. Succeeds also if the qdisc or the interface is gone.
    pub fn remove_empty_clsact(&self, index: InterfaceIndex) -> Result<()> {
        let qdiscs: Vec<TcMessage> =
            self.runtime.block_on(self.handle.qdisc().get().execute().try_collect())?;
        let exists =
            qdiscs.iter().any(|qdisc| qdisc.header.index == index.id as i32 && kind(qdisc) == "clsact");
        if exists && self.filters(index)?.is_empty() {
            let mut request = self.handle.qdisc().del(index.id as i32);
            request.message_mut().header.parent = TcHandle::CLSACT;
            self.runtime.block_on(request.execute())?;
        }
        Ok(())
    }
}

fn kind(message: &TcMessage) -> &str {
    let kind = message.attributes.iter().find_map(|attribute| match attribute {
        TcAttribute::Kind(kind) => Some(kind.as_str()),
        _ => None,
    });
    kind.unwrap_or_default()
}

fn filter(message: &TcMessage) -> Option<Filter> {
    let mut options = message.attributes.iter().flat_map(|attribute| match attribute {
        TcAttribute::Options(options) => options.as_slice(),
        _ => &[],
    });
    let program = options.find_map(|option| match option {
        TcOption::Bpf(TcFilterBpfOption::ProgId(id)) => Some(Filter::Program(*id)),
        _ => None,
    });
    // The filters of each priority come after a heading, which has no handle.
    let is_heading = kind(message) == "bpf" && message.header.handle == TcHandle::UNSPEC;
    program.or_else(|| (!is_heading).then(|| Filter::Other(kind(message).into())))
}
