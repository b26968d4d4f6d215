//! Tells the user which linears run in int8.

use anetrain_models::{Linear, Scales, Site};

/// `origin` completes "with scales ...".
pub(super) fn describe(scales: &Scales, layers: usize, origin: &str) -> String {
    let all = layers * Linear::ALL.len();
    let (mut rounded, mut lists) = (all, Vec::new());
    for site in Site::ALL {
        let left: Vec<usize> = (0..layers).filter(|&layer| !scales.covers(site, layer)).collect();
        if !left.is_empty() {
            let names: Vec<&str> = site.linears().iter().map(|linear| linear.name()).collect();
            rounded -= left.len() * names.len();
            lists.push(format!("{} in {}", names.join("/"), layer_list(&left)));
        }
    }
    let outliers = match lists.is_empty() {
        true => String::new(),
        false => format!(", and for their outliers {}", lists.join("; ")),
    };
    format!(
        "{rounded} of {all} linears run in int8, with scales {origin}. Left in floating point \
         (fp16 on the Neural Engine): the classifier{outliers}."
    )
}

/// Such as "layer 4" or "layers 1-2, 9".
fn layer_list(ascending: &[usize]) -> String {
    let span = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let spans: Vec<String> = ascending.chunk_by(|a, b| a + 1 == *b).map(span).collect();
    let noun = if ascending.len() == 1 { "layer" } else { "layers" };
    format!("{noun} {}", spans.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_linears_left_in_floating_point_are_counted_and_named_by_layer() {
        let rounded = [
            (Site::AttentionInput, vec![0, 1, 2, 3]),
            (Site::AttentionOutput, vec![0, 1, 2, 3]),
            (Site::FfnInput, vec![0, 1, 3]),
            (Site::FfnHidden, vec![2]),
        ];
        let names = rounded.into_iter().flat_map(|(site, layers)| {
            layers.into_iter().flat_map(move |layer| Scales::names(site, layer))
        });
        let report = describe(&Scales(names.map(|name| (name, 1.0)).collect()), 4, "given");
        assert!(report.starts_with("23 of 28 linears run in int8, with scales given."), "{report}");
        let list = "outliers gate_proj/up_proj in layer 2; down_proj in layers 0-1, 3.";
        assert!(report.ends_with(list), "{report}");
    }
}
