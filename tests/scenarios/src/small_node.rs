//! The map capacities of a node with little memory.

use tidegate::bpf::Capacity;
use tidegate_lab::Agent;

/// The agent gets the defaults of the smallest node, on every machine. Larger maps only take longer to make.
pub fn on_small_node(mut agent: Agent) -> Agent {
    agent.first_capacities = Capacity::for_memory(0).map(|capacity| capacity.to_string()).collect();
    agent
}
