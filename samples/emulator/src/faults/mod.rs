// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Faults on demand: reading rules, and deciding when they fire. The layers after this one offer
//! it [`Occasion`]s and carry out its [`Action`]s.

mod injector;
mod occasion;
mod plan;
mod rule;
mod spec;
pub mod words;

pub use injector::{Injector, Party};
pub use occasion::{Occasion, Place, QpFacts, Site};
pub use plan::Plan;
pub use rule::{Action, Class, Fate, Operation, Owner, Rule, Schedule, Selector, Upset};
pub use spec::Shape;

/// The injector, as the fabric and its adapters share it.
pub type SharedInjector = std::rc::Rc<std::cell::RefCell<Injector>>;
