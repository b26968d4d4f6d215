//! What a run trains towards, and the passes that each objective makes.
//!
//! A device gives log-probabilities and takes a weight for each. So an objective is a function on the
//! host: `losses` has those, and the other files take micro-batches through them.

pub(crate) mod distillation;
mod losses;
pub(crate) mod preferences;
mod work;

use anetrain_data::Feedback;
use anetrain_events::Metrics;
use serde::{Deserialize, Serialize};

use crate::options::from_names;
use crate::store::scores::Scores;
use crate::{Ranks, Result, Session};
pub(crate) use work::Work;

/// What a run trains towards. Each loss is TRL's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Objective {
    /// Predicts the data's next token.
    #[default]
    Sft,
    /// Favours the better answer of each pair more than the model did at the start.
    Dpo,
    /// Imitates the better answer of each pair, and raises its odds over the worse one's.
    Orpo,
    /// Like DPO, from single answers that are labelled good or bad.
    Kto,
    /// Matches a teacher's probabilities for the next token.
    Distill,
}

from_names!(Objective, "objective", {
    "sft" => Sft, "dpo" => Dpo, "orpo" => Orpo, "kto" => Kto, "distill" => Distill,
});

impl Objective {
    /// What its data says of the answers.
    pub(crate) fn feedback(self) -> Feedback {
        match self {
            Self::Sft | Self::Distill => Feedback::None,
            Self::Dpo | Self::Orpo => Feedback::Pairs,
            Self::Kto => Feedback::Labels,
        }
    }

    /// Whether it compares with the model at the start.
    pub(crate) fn has_reference(self) -> bool {
        matches!(self, Self::Dpo | Self::Kto)
    }
}

/// What all ranks together found for some work.
pub(crate) struct Measured {
    pub loss: f64,
    pub tokens: u64,
    pub metrics: Metrics,
}

/// Takes the work through the session's objective. Unless it is held out, that adds its gradients.
/// `scores` are the reference's or the teacher's. Next-token loss is only measured, as its steps have a
/// faster way.
pub(crate) fn measure(
    work: &Work,
    session: &mut Session,
    scores: Option<&Scores>,
    ranks: &mut Ranks,
) -> Result<Measured> {
    match session.settings.objective {
        Objective::Sft => work.mean_loss(&mut *session.executable, ranks, &mut |_, _| ()),
        Objective::Dpo | Objective::Orpo | Objective::Kto => {
            preferences::measure(work, session, scores, ranks)
        }
        Objective::Distill => {
            distillation::measure(work, session, scores.expect("the teacher has scored"), ranks)
        }
    }
}
