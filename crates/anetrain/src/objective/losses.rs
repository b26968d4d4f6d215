//! Each objective's loss for one pair, answer or token.
//!
//! A *weight* is minus the loss's slope in a log-probability, which is what a device takes.

/// A mean log-probability counts as at most this. At 0 its odds would be infinite, and fp16 can round
/// it up to there.
const HIGHEST_MEAN: f64 = -1e-5;

/// One less a sum of probabilities is mostly rounding below this, so a student's is not believed there.
const SMALLEST_REST: f64 = 1e-4;

/// The loss of a pair, and the weight of each side. The better side is first.
pub type OfPair = (f64, [f64; 2]);

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// `-ln sigmoid(x)`, without overflow.
fn surprise(x: f64) -> f64 {
    (-x).max(0.0) + (-x.abs()).exp().ln_1p()
}

/// From each answer's log-probability less the reference's.
pub fn dpo(beta: f64, [chosen, rejected]: [f64; 2]) -> OfPair {
    let margin = beta * (chosen - rejected);
    let weight = beta * sigmoid(-margin);
    (surprise(margin), [weight, -weight])
}

/// The part of ORPO that is not imitation, from the mean log-probability of each answer's tokens.
pub fn odds_ratio(beta: f64, means: [f64; 2]) -> OfPair {
    let means = means.map(|mean| mean.min(HIGHEST_MEAN));
    let against = means.map(|mean| -mean.exp_m1());
    let log_ratio = (means[0] - against[0].ln()) - (means[1] - against[1].ln());
    let weight = beta * sigmoid(-log_ratio);
    (beta * surprise(log_ratio), [weight / against[0], -weight / against[1]])
}

/// The loss and the weight of one answer, from its log-probability less the reference's and less the KL.
pub fn kto(beta: f64, excess: f64, is_good: bool) -> (f64, f64) {
    let sign = if is_good { 1.0 } else { -1.0 };
    let loss = sigmoid(-sign * beta * excess);
    (loss, sign * beta * loss * (1.0 - loss))
}

/// The KL divergence from a teacher's probabilities to a student's log-probabilities, for one token.
/// All ids but these count as one more outcome. Writes the weight of each id.
pub fn divergence(teacher: &[f64], student: &[f64], weights: &mut [f64]) -> f64 {
    let term = |p: f64, log_q: f64| if p > 0.0 { p * (p.ln() - log_q) } else { 0.0 };
    // Rounding can take the teacher's sum a little past 1.
    let sum: f64 = teacher.iter().sum();
    let (rest, whole) = ((1.0 - sum).max(0.0), sum.max(1.0));
    let own_rest = 1.0 - student.iter().map(|log_q| log_q.exp()).sum::<f64>();
    let own_rest = own_rest.max(rest.min(SMALLEST_REST));
    let ratio = if rest > 0.0 { rest / own_rest } else { 0.0 };
    let mut loss = term(rest, own_rest.ln());
    for ((p, &log_q), weight) in teacher.iter().map(|p| p / whole).zip(student).zip(weights) {
        loss += term(p, log_q);
        *weight = p - ratio * log_q.exp();
    }
    loss
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks weights against finite differences.
    fn check<const N: usize>(at: [f64; N], of: impl Fn([f64; N]) -> (f64, [f64; N])) {
        for (index, weight) in of(at).1.into_iter().enumerate() {
            let moved = |by: f64| {
                of(std::array::from_fn(|it| at[it] + if it == index { by } else { 0.0 })).0
            };
            let slope = (moved(1e-6) - moved(-1e-6)) / 2e-6;
            assert!((weight + slope).abs() < 1e-7 && weight != 0.0, "{weight} for {}", -slope);
        }
    }

    #[test]
    fn each_weight_is_minus_the_slope_of_its_loss() {
        check([3.0, -4.0], |it| dpo(0.2, it));
        check([-0.3, -1.7], |it| odds_ratio(0.2, it));
        for is_good in [true, false] {
            check([2.5], |[it]| (kto(0.2, it, is_good).0, [kto(0.2, it, is_good).1]));
        }
        check([-1.0, -2.0, -3.0], |student| {
            let mut weights = [0.0; 3];
            (divergence(&[0.7, 0.2, 0.0], &student, &mut weights), weights)
        });
    }

    #[test]
    fn certainty_gives_finite_losses_and_weights() {
        for (loss, weights) in
            [dpo(0.1, [-1e5, 1e5]), odds_ratio(0.1, [0.0, 1e-3]), odds_ratio(0.1, [-800.0, 0.0])]
        {
            assert!(
                loss.is_finite() && weights.iter().all(|it| it.abs() < 1e5),
                "{loss} {weights:?}"
            );
        }
        for teacher in [[0.6, 0.3], [1.0, 1e-4]] {
            let mut weights = [0.0; 2];
            let loss = divergence(&teacher, &[1e-4, -30.0], &mut weights);
            assert!(
                loss.is_finite() && weights.iter().all(|it| it.abs() < 1e4),
                "{loss} {weights:?}"
            );
        }
    }
}
