//! Ranks telling each other which unit they enter or leave.
//!
//! An announcement is a tiny all-gather in the rank's queue. A rank that runs the model does not
//! wait for it. A rank with no data does, and so learns which weights to send without knowing the model's
//! control flow. Ranks that run different units find out here, by name.

use super::plan::ModelPlan;
use crate::comm::Pending;
use crate::error::{Error, Result};

/// What a rank is about to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Intent {
    /// `tracked` says whether an input needs a gradient.
    Enter {
        unit: usize,
        grad: bool,
        tracked: bool,
    },
    Skip {
        unit: usize,
        grad: bool,
    },
    Leave {
        unit: usize,
    },
    /// This rank is inside a call that it skips, and will do whatever the others do next.
    Shadow,
}

impl Intent {
    fn encode(self) -> [u32; 4] {
        match self {
            Self::Enter { unit, grad, tracked } => [0, unit as u32, grad.into(), tracked.into()],
            Self::Skip { unit, grad } => [1, unit as u32, grad.into(), 0],
            Self::Leave { unit } => [2, unit as u32, 0, 0],
            Self::Shadow => [3, 0, 0, 0],
        }
    }

    fn decode([kind, unit, grad, tracked]: [u32; 4]) -> Self {
        let (unit, grad, tracked) = (unit as usize, grad != 0, tracked != 0);
        match kind {
            0 => Self::Enter { unit, grad, tracked },
            1 => Self::Skip { unit, grad },
            2 => Self::Leave { unit },
            _ => Self::Shadow,
        }
    }

    fn call(self) -> Option<(usize, bool)> {
        match self {
            Self::Enter { unit, grad, .. } | Self::Skip { unit, grad } => Some((unit, grad)),
            Self::Leave { .. } | Self::Shadow => None,
        }
    }

    /// What two ranks do together, unless they disagree.
    fn join(self, other: Self) -> Option<Self> {
        match (self, other) {
            (Self::Shadow, known) | (known, Self::Shadow) => Some(known),
            _ if self.call() != other.call() => None,
            (Self::Enter { tracked: true, .. }, _) | (_, Self::Skip { .. }) => Some(self),
            _ => Some(other),
        }
    }

    fn describe(self, names: &[String]) -> String {
        match (self, self.call()) {
            (_, Some((unit, true))) => format!("the call of unit `{}`", names[unit]),
            (_, Some((unit, false))) => {
                format!("the call of unit `{}` without gradients", names[unit])
            }
            (Self::Leave { unit }, _) => format!("the end of unit `{}`", names[unit]),
            _ => "a call that it skips".into(),
        }
    }
}

/// Tells the other ranks what this one is about to do. The result is what the ranks do together.
pub(crate) fn announce(plan: &ModelPlan, intent: Intent) -> Pending<Intent> {
    let all = plan.mesh.all();
    if all.size() == 1 {
        return Pending::ready(intent);
    }
    let (names, fingerprint) = (plan.unit_names.clone(), plan.fingerprint);
    all.start(move |link, members| {
        let compared = format!("an announcement of model {fingerprint:016x}");
        let description = format!("{} (model {fingerprint:016x})", intent.describe(&names));
        let bytes =
            link.announce(members, compared, description, bytemuck::bytes_of(&intent.encode()))?;
        let decode = |bytes| Intent::decode(bytemuck::pod_read_unaligned(bytes));
        agree(bytes.chunks_exact(size_of::<[u32; 4]>()).map(decode), &names)
    })
}

pub(super) fn agree(intents: impl Iterator<Item = Intent>, names: &[String]) -> Result<Intent> {
    let (mut leader, mut joint) = (0, Intent::Shadow);
    for (rank, intent) in intents.enumerate() {
        if joint == Intent::Shadow {
            leader = rank;
        }
        joint = joint.join(intent).ok_or_else(|| Error::Mismatch {
            rank: leader,
            ours: joint.describe(names),
            peer: rank,
            theirs: format!(
                "{} (a rank with no data for a unit must call its `skip`)",
                intent.describe(names)
            ),
        })?;
    }
    Ok(joint)
}
