//! MLX keeps a quantised matrix as three tensors: `X.weight` with the codes, `X.scales` and `X.biases`.

use anetrain_ir::Affine;
use anetrain_models::Declared;

use crate::Result;
use crate::tensors::{Element, StoredTensor, Tensors};

/// Makes one tensor of each such three. As in mlx-lm, the shapes say how many bits and how large a
/// group each module has, given the columns that the model declares.
pub(crate) fn join_quantized(tensors: &mut Tensors, declared: &[Declared]) -> Result<()> {
    let mut columns_of = std::collections::HashMap::new();
    for Declared { param, place, .. } in declared {
        // A parameter may be some of a tensor's columns, as each layer's part of Gemma 4's second table is.
        let whole = place.as_ref().and_then(|it| Some((it.tensor.clone(), *it.shape.last()?)));
        columns_of.extend(
            whole.into_iter().chain(super::own_name(&param.name).zip(Some(param.ty.width()))),
        );
    }
    // A tied model's file may have the table under both names.
    if let Some(&width) = columns_of.get(anetrain_models::EMBEDDING) {
        columns_of.insert(anetrain_models::CLASSIFIER.into(), width);
    }
    let coded = tensors.iter().filter(|(_, it)| matches!(it.element, Element::Codes));
    for name in coded.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
        let (Some(module), Some(&columns)) = (name.strip_suffix(".weight"), columns_of.get(&name))
        else {
            continue;
        };
        let grids = ["scales", "biases"].map(|part| tensors.remove(&format!("{module}.{part}")));
        let codes = tensors.get_mut(&name).expect("it was just listed");
        *codes = joined(codes, grids, columns).ok_or_else(|| {
            codes.source.problem(format!(
                "{name} has shape {:?}, and with its scales and biases is not a matrix of {columns} \
                 columns in MLX's affine format; use the config that belongs to these weights, or \
                 fetch them again",
                codes.shape
            ))
        })?;
    }
    Ok(())
}

fn joined(
    codes: &StoredTensor,
    grids: [Option<StoredTensor>; 2],
    columns: usize,
) -> Option<StoredTensor> {
    let [Some(scales), Some(biases)] = grids else { return None };
    let (&[rows, words], &[_, groups], Element::Float(float)) =
        (&codes.shape[..], &scales.shape[..], &scales.element)
    else {
        return None;
    };
    let affine = Affine {
        bits: words.checked_mul(32)? / columns,
        group: columns.checked_div(groups)?,
        float: *float,
    };
    let fits = affine.is_known()
        && (affine.bits * columns, affine.group * groups) == (32 * words, columns)
        && scales.shape[0] == rows
        && (biases.shape == scales.shape && biases.exact_type() == scales.exact_type());
    let mut joined = codes.clone();
    joined.element = Element::Affine(affine, Box::new([scales, biases]));
    joined.shape = vec![rows, columns];
    fits.then_some(joined)
}
