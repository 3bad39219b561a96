//! Whole plans in the cache, so that a program that was built before is neither scheduled nor lowered again.

use tenweft_abi::Plan;

use crate::cache::{Entry, INDEX};

/// The place of one plan in the cache.
pub struct CachedPlan(Entry);

impl CachedPlan {
    /// `key` must hold everything that decides the plan.
    pub fn new(key: &[u8]) -> Self {
        Self(Entry::new(INDEX, key, "plan"))
    }

    /// The plan, without the values of its constants, if it is there and intact.
    pub fn read(&self) -> Option<Plan> {
        let plan = serde_json::from_slice(&self.0.read()?).ok()?;
        tracing::debug!(name = self.0.name, "found in the cache");
        Some(plan)
    }

    /// Stores the plan and gives it back. If the cache cannot be written, the plan is made again the next time.
    pub fn store(&self, plan: Plan) -> Plan {
        let Ok(bytes) = serde_json::to_vec(&plan) else { return plan };
        // Formulas may nest more deeply than the reader allows.
        if serde_json::from_slice::<Plan>(&bytes).is_err() {
            return plan;
        }
        self.0.store(&bytes);

        // A new plan lies scattered among what lowering has freed, and would keep all those pages in use. A copy lies
        // together only if the original is freed first.
        let constants = plan.constants.clone();
        drop(plan);
        Plan { constants, ..serde_json::from_slice(&bytes).expect("these bytes were read above") }
    }
}
