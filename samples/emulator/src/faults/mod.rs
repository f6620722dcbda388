// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Faults on demand: reading rules, and deciding when they fire. The layers after this one offer
//! it [`Occasion`]s and carry out its [`Action`]s.

mod injector;
mod occasion;

pub use ferro_control::{fault::*, Shape};
pub use injector::{Injector, Party};
pub use occasion::{body_operation, command_name, work_operation, Occasion, Place, QpFacts, Site};

/// The injector, as the fabric and its adapters share it.
pub type SharedInjector = std::rc::Rc<std::cell::RefCell<Injector>>;
