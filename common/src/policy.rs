//! Policy: (subject class, peer class, protocol, port) → verdict.
//!
//! Every value is [`Staged`], so one write to `policy_epoch` switches all three tables at once.

use bytemuck::{Pod, Zeroable};

use crate::{Address, id, order_by_data};

/// Set on a connection that an egress rule allows.
pub const MARK_EGRESS: u16 = 0x1000;
/// Set on a connection that an ingress rule allows.
pub const MARK_INGRESS: u16 = 0x2000;
/// Beside the marks of a connection that a `domainNames` rule would allow, had its answer not expired.
pub const ANSWER_EXPIRED: u16 = 0x0001;

id! {
    /// Local pods under the same rules in one direction. `NONE` is a pod that no policy selects.
    SubjectId
}

id! {
    /// Addresses that match the same rules. In a rule's key, `NONE` stands for any peer.
    ClassId
}

id! {
    /// Names one rule of one policy.
    RuleId
}

/// The only value in `policy_epoch`. Each commit adds one.
pub type Epoch = u64;

/// A value together with its successor. A zeroed `Value` means the same as no entry.
pub trait Staged: Pod {
    type Value: Pod + Eq;

    /// Reads as `before` while the epoch is `staged_in`, and as `after` from the next commit on.
    fn new(staged_in: Epoch, before: Self::Value, after: Self::Value) -> Self;

    fn at(&self, epoch: Epoch) -> &Self::Value;
}

macro_rules! staged {
    ($(#[$doc:meta])* $name:ident, $value:ty) => {
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
        pub struct $name {
            pub staged_in: Epoch,
            pub before: $value,
            pub after: $value,
        }

        impl Staged for $name {
            type Value = $value;

            fn new(staged_in: Epoch, before: $value, after: $value) -> Self {
                Self { staged_in, before, after }
            }

            #[inline(always)]
            fn at(&self, epoch: Epoch) -> &$value {
                if epoch == self.staged_in { &self.before } else { &self.after }
            }
        }
    };
}

staged! {
    /// The value of `policy_pods`, whose key is the [`crate::InterfaceIndex`] of the pod's veth.
    StagedPod, LocalPod
}

staged! {
    /// The value of `policy_peers`.
    StagedClass, ClassId
}

staged! {
    /// The value of `policy_rules`.
    StagedVerdict, Verdict
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct LocalPod {
    pub ingress: SubjectId,
    pub egress: SubjectId,
    /// The subjects if audited policies were enforced too. `NONE` where no audited policy selects the pod.
    pub audited_ingress: SubjectId,
    pub audited_egress: SubjectId,
    /// The sources that the pod may use. Both are [`Address::NONE`] while no pod is known here.
    pub ipv4: Address,
    pub ipv6: Address,
    pub flags: u32,
    pub _pad: u32,
}

impl LocalPod {
    /// A router or a VPN: it may send from any address. Its egress policy still holds.
    pub const ANY_SOURCE: u32 = 1 << 0;
    /// The node is in audit mode: what the source check would drop is only reported.
    pub const SOURCE_AUDITED: u32 = 1 << 1;
    /// A `domainNames` rule selects it, so it learns from its DNS answers.
    pub const LEARNS_NAMES: u32 = 1 << 2;
}

/// The entry for the peer's class decides. If it is absent or zero, that for any peer does. If that is too,
/// the connection is dropped.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Verdict {
    /// [`MARK_EGRESS`] or [`MARK_INGRESS`] if a rule allows the connection, else 0.
    pub mark: u16,
    pub flags: u16,
    pub rule: RuleId,
}

impl Verdict {
    /// An Admin or Baseline rule denies the connection.
    pub const DENY: u16 = 1 << 0;
    /// No rule decides and the pod is not isolated, so the connection passes unmarked.
    pub const OPEN: u16 = 1 << 1;

    /// The flags' other bits hold the [level](Self::level).
    const LEVEL_SHIFT: u32 = 2;

    #[inline(always)]
    pub fn decides(&self) -> bool {
        self.mark | self.flags & (Self::DENY | Self::OPEN) != 0
    }

    #[inline(always)]
    pub fn allows(&self) -> bool {
        self.mark & !ANSWER_EXPIRED | self.flags & Self::OPEN != 0
    }

    /// Orders a subject's `domainNames` rules among its other Admin rules. In the entry of a name it is the rule's own
    /// level. In that of an address it is the first level that comes after the matching Admin rule, or 0 if none does.
    #[inline(always)]
    pub fn level(&self) -> u16 {
        self.flags >> Self::LEVEL_SHIFT
    }

    /// Levels too high to store count as the highest, at which a name overrides no Admin rule.
    pub fn at_level(self, level: u16) -> Self {
        let level = level.min(u16::MAX >> Self::LEVEL_SHIFT) << Self::LEVEL_SHIFT;
        Self { flags: self.flags & (Self::DENY | Self::OPEN) | level, ..self }
    }

    /// Whether this entry of a name comes before the entry of its address.
    #[inline(always)]
    pub fn overrides(&self, for_address: &Self) -> bool {
        self.mark != 0 && self.level() <= for_address.level().wrapping_sub(1)
    }

    /// Of several names that allow a connection, the one whose entry has the least decides.
    #[inline(always)]
    pub fn precedence(&self) -> u64 {
        u64::from(self.level()) << 32 | u64::from(self.rule.id)
    }
}

/// What `policy_rules` matches.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct RuleMatch {
    pub subject: SubjectId,
    pub peer: ClassId,
    pub protocol: u8,
    /// Big-endian.
    pub port: [u8; 2],
    /// A trie stores its value right after the key, and a staged value needs 8-byte alignment.
    pub _pad: [u8; 5],
}

impl RuleMatch {
    /// The prefix that covers every protocol.
    pub const PEER_BITS: u32 = 64;
    /// The prefix that covers every port of one protocol.
    pub const PROTOCOL_BITS: u32 = Self::PEER_BITS + 8;
    /// The prefix that covers one port.
    pub const PORT_BITS: u32 = Self::PROTOCOL_BITS + 16;

    #[inline(always)]
    pub fn new(subject: SubjectId, peer: ClassId, protocol: u8, port: u16) -> Self {
        Self { subject, peer, protocol, port: port.to_be_bytes(), _pad: [0; 5] }
    }
}

/// The key of `policy_rules`. Bits past the prefix are zero.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct RuleKey {
    pub prefix_len: u32,
    pub data: RuleMatch,
}

order_by_data!(RuleKey);
