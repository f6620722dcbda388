// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Faults as the user wrote them, before they are checked against a cluster.

use super::{Fault, Plan, MAX_FAULTS};
use crate::Shape;
use anyhow::{ensure, Context, Result};
use serde::{Deserialize, Serialize};
use std::{fs::File, io::Read, path::Path};

const MAX_PLAN_BYTES: usize = 1 << 20;

/// A spec, or the contents of a plan file.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub enum Source {
    Spec(String),
    Plan { name: String, text: String },
}

impl Source {
    /// Reads the plan at `path`.
    pub fn read_plan(path: &Path) -> Result<Self> {
        let read = || {
            let mut text = String::new();
            (File::open(path)?.take(MAX_PLAN_BYTES as u64 + 1)).read_to_string(&mut text)?;
            ensure!(
                text.len() <= MAX_PLAN_BYTES,
                "it is longer than {MAX_PLAN_BYTES} bytes"
            );
            Ok(text)
        };
        Ok(Self::Plan {
            name: path.to_string_lossy().into(),
            text: read().with_context(|| format!("cannot read the plan {path:?}"))?,
        })
    }
}

/// Specs and plans, in order.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Faults {
    pub sources: Vec<Source>,
    /// Overrides the seed of any plan.
    pub seed: Option<u64>,
}

impl Faults {
    pub fn from_specs(specs: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let sources = specs.into_iter().map(|spec| Source::Spec(spec.into()));
        Self {
            sources: sources.collect(),
            seed: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.sources.is_empty() && self.seed.is_none()
    }

    /// Parses all sources into one plan for a cluster of this shape.
    pub fn parse(&self, shape: &Shape) -> Result<Plan> {
        let mut all = Plan::default();
        for source in &self.sources {
            match source {
                Source::Spec(spec) => all.faults.push(Fault::parse(spec, shape)?),
                Source::Plan { name, text } => {
                    let plan = Plan::parse(name, text, shape)?;
                    all.seed = plan.seed.or(all.seed);
                    all.faults.extend(plan.faults);
                }
            }
        }
        all.seed = self.seed.or(all.seed);
        all.check_room(0)?;
        Ok(all)
    }
}

impl Plan {
    /// Fails unless the plan's faults fit beside `active` others.
    pub fn check_room(&self, active: usize) -> Result<()> {
        ensure!(
            active + self.faults.len() <= MAX_FAULTS,
            "at most {MAX_FAULTS} faults can be in force at once"
        );
        Ok(())
    }
}
