//! Tests that need the engine's insides: the seeded simulation, the limits on a peer, and the bodies of the fuzz
//! targets.

mod attack;
#[cfg_attr(not(fuzzing), allow(unreachable_pub))]
pub mod fuzz;
#[cfg(test)]
mod limits;
#[cfg(test)]
mod model;
mod rig;
#[cfg(test)]
mod simulation;
