//! Tests of the public interface. They live in the crate so that they can hook its system calls.

mod capacity;
mod capture;
mod concurrency;
mod crash;
mod faults;
mod fixture;
mod fuzz;
mod layered;
mod raw;
mod refusal;
mod supplied;
