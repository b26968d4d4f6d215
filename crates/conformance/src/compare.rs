//! How near is near enough.

use anetrain_ir::{Executable, ParamId, Program, Slot};

/// A check's verdict. The error is a device's own, or says what differed.
pub(crate) type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

pub(crate) fn ensure(holds: bool, otherwise: &str) -> Outcome {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

/// Fails if `error` is over `tolerance`, or is not a number.
pub(crate) fn within(what: &str, error: f64, tolerance: f64) -> Outcome {
    ensure(error <= tolerance, &format!("{what} is off by {error:.2e}, over {tolerance:.0e}"))
}

pub(crate) fn scalars_agree(what: &str, [actual, expected]: [f64; 2], tolerance: f64) -> Outcome {
    let error = if actual == expected { 0.0 } else { ((actual - expected) / expected).abs() };
    within(&format!("{what} ({actual} for {expected})"), error, tolerance)
}

fn norm(values: impl IntoIterator<Item = f32>) -> f64 {
    values.into_iter().map(|x| f64::from(x).powi(2)).sum::<f64>().sqrt()
}

/// The norm of the difference over the norm of `expected`, which counts as at least `floor` an
/// element.
fn floored_error(actual: &[f32], expected: &[f32], floor: f64) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let difference = norm(actual.iter().zip(expected).map(|(a, e)| a - e));
    let size = norm(expected.iter().copied()).max(floor * (expected.len() as f64).sqrt());
    if difference == 0.0 { 0.0 } else { difference / size }
}

/// The norm of the difference, over the norm of `expected`.
pub fn relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    floored_error(actual, expected, 0.0)
}

/// Like [`relative_error`] for losses. Their common part, the log of the vocabulary, would hide
/// an error, so it is measured against their spread, or against one nat if that is more.
pub(crate) fn loss_error(actual: &[f32], expected: &[f32]) -> f64 {
    let mean = expected.iter().sum::<f32>() / expected.len() as f32;
    let centred = |losses: &[f32]| losses.iter().map(|loss| loss - mean).collect::<Vec<_>>();
    floored_error(&centred(actual), &centred(expected), 1.0)
}

/// A copy of a slot.
pub fn read_slot(
    executable: &dyn Executable,
    program: &Program,
    slot: Slot,
) -> anetrain_ir::Result<Vec<f32>> {
    let mut data = vec![f32::NAN; program.param(slot.param()).elements()];
    executable.read(slot, &mut data)?;
    Ok(data)
}

pub(crate) fn trained(program: &Program) -> impl Iterator<Item = ParamId> {
    program.each_param().filter(|(_, param)| param.trainable).map(|(id, _)| id)
}

/// One kind of slot, for each trained parameter.
pub(crate) fn read_trained(
    executable: &dyn Executable,
    program: &Program,
    slot: impl Fn(ParamId) -> Slot + Copy,
) -> Outcome<Vec<Vec<f32>>> {
    trained(program).map(|id| Ok(read_slot(executable, program, slot(id))?)).collect()
}

/// Compares a tensor for each trained parameter, and names all that are off.
///
/// Some gradients cancel to nothing, such as that of the queries when each token sees only
/// itself, and leave rounding noise. So a tensor counts as at least a twentieth of the typical size.
pub(crate) fn trained_agree(
    what: &str,
    program: &Program,
    [actual, expected]: [&[Vec<f32>]; 2],
    tolerance: f64,
) -> Outcome {
    let all = expected.concat();
    let floor = norm(all.iter().copied()) / (all.len() as f64).sqrt() / 20.0;
    let failure = |(index, id): (usize, ParamId)| {
        let error = floored_error(&actual[index], &expected[index], floor);
        let what = format!("the {what} of {}", program.param(id).name);
        within(&what, error, tolerance).err().map(|error| error.to_string())
    };
    let failures: Vec<String> = trained(program).enumerate().filter_map(failure).collect();
    ensure(failures.is_empty(), &failures.join("\n    "))
}

/// Compares one kind of slot between a device and the reference.
pub(crate) fn slots_agree(
    what: &str,
    program: &Program,
    both: &[Box<dyn Executable>; 2],
    slot: impl Fn(ParamId) -> Slot + Copy,
    tolerance: f64,
) -> Outcome {
    let actual = read_trained(&*both[0], program, slot)?;
    let expected = read_trained(&*both[1], program, slot)?;
    trained_agree(what, program, [&actual, &expected], tolerance)
}

/// Does the same to a device and to the reference.
pub(crate) fn on_both<T>(
    [device, reference]: &mut [Box<dyn Executable>; 2],
    mut act: impl FnMut(&mut dyn Executable) -> anetrain_ir::Result<T>,
) -> Outcome<[T; 2]> {
    Ok([act(&mut **device)?, act(&mut **reference)?])
}
