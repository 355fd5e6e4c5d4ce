//! A connection as the table holds it, and as each of its directions sees it.

use bytemuck::{Pod, Zeroable};

use super::Life;
use crate::{Backend, Flow, FlowKey, InterfaceIndex, MemberKey, RuleId, SetId};

/// Two cache lines. [`Flow`] describes the fields that the two share.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[non_exhaustive]
pub struct FlowRecord {
    pub life: Life,
    /// The client's packets and the server's, as they reach their hook. Each leaves as the reverse of the other.
    pub request: FlowKey,
    pub reply: FlowKey,
    /// For TCP, the sequence number that the client and the server send next. Once a connection has closed, the
    /// second is the client's last timestamp. For UDP, the first is the second in which the flow began.
    pub next: [u32; 2],
    pub interface: InterfaceIndex,
    pub epoch: u32,
    pub set: SetId,
    pub rule: RuleId,
    pub audited_rule: RuleId,
    pub payer: InterfaceIndex,
    pub marks: u16,
    pub flags: u16,
    pub audit: u8,
    _pad: [u8; 3],
}

impl FlowRecord {
    pub(super) const WORDS: usize = size_of::<Self>() / size_of::<u64>();

    #[inline(always)]
    pub fn key(&self, is_reply: bool) -> &FlowKey {
        if is_reply { &self.reply } else { &self.request }
    }

    /// As [`Flow::member`].
    #[inline(always)]
    pub fn member(&self) -> MemberKey {
        MemberKey {
            set: self.set,
            backend: Backend::new(self.reply.tuple.source, self.reply.tuple.source_port),
        }
    }

    #[inline(always)]
    pub fn is_counted(&self) -> bool {
        self.marks & Flow::COUNTED != 0
    }

    /// Fills in `flow` for one direction, all but its deadline.
    #[inline(always)]
    pub fn read(&self, life: Life, is_reply: bool, flow: &mut Flow) {
        let other = self.key(!is_reply);
        other.tuple.reverse_into(&mut flow.rewritten);
        (flow.sent, flow.received) =
            if is_reply { (life.server, life.client) } else { (life.client, life.server) };
        (flow.interface, flow.epoch, flow.set, flow.payer) =
            (self.interface, self.epoch, self.set, self.payer);
        (flow.rule, flow.audited_rule, flow.marks, flow.audit) =
            (self.rule, self.audited_rule, self.marks, self.audit);
        (flow.flags, flow.partner_side) = (self.flags | if is_reply { Flow::REPLY } else { 0 }, other.side);
    }

    /// One direction as layout 1 stored it.
    #[inline(always)]
    pub fn export(&self, is_reply: bool, flow: &mut Flow) {
        self.read(self.life, is_reply, flow);
        flow.sent &= crate::progress::OF_LAYOUT_1;
        flow.received &= crate::progress::OF_LAYOUT_1;
        let timeout = self.life.timeout();
        flow.deadline = if timeout == 0 { 0 } else { self.life.seen.wrapping_add(timeout + 1) };
    }

    /// Fills in the record from one direction of a connection, after a packet at `now`.
    #[inline(always)]
    pub fn write(&mut self, key: &FlowKey, flow: &Flow, now: u32) {
        let (own, other, progress) = match flow.has(Flow::REPLY) {
            true => (&mut self.reply, &mut self.request, [flow.received, flow.sent]),
            false => (&mut self.request, &mut self.reply, [flow.sent, flow.received]),
        };
        *own = *key;
        flow.rewritten.reverse_into(&mut other.tuple);
        (other.protocol, other.side, other._pad) = (key.protocol, flow.partner_side, [0; 2]);
        self.life = Life::zeroed().after(key.protocol, progress, now);
        (self.interface, self.epoch, self.set, self.payer) =
            (flow.interface, flow.epoch, flow.set, flow.payer);
        (self.rule, self.audited_rule, self.marks, self.audit) =
            (flow.rule, flow.audited_rule, flow.marks, flow.audit);
        (self.flags, self.next) = (flow.flags & !Flow::REPLY, [0; 2]);
    }

    /// The same for an entry of layout 1, which has a deadline.
    #[inline(always)]
    pub fn import(&mut self, key: &FlowKey, flow: &Flow, now: u32) {
        self.write(key, flow, now);
        let left = flow.deadline.saturating_sub(now);
        self.life.seen = now.wrapping_sub(self.life.timeout().saturating_sub(left));
        if self.life.is_lasting() {
            self.life = self.life.kept();
        }
    }
}
