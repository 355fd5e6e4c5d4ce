//! What a hook does with a packet that it does not drop. A drop is an `Err` with its reason.

pub enum Action {
    /// On to the hook's other programs, and then the stack or the device.
    Pass,
    /// With the number that the program must return.
    Redirect(i32),
}
