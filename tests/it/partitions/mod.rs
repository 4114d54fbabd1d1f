//! Order by key across replicas. Each replica here is a container with connections of its own.

mod balance;
mod existing;
mod failures;
mod handover;
mod refusals;
mod rig;
mod seats;
mod sending;
