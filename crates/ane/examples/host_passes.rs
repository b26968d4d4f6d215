//! Prints the host's share of a Stories110M step on the Neural Engine, as multiples of a copy.

fn main() -> anetrain_ir::Result<()> {
    // 110 million parameters, in matrices of that model's commonest shape.
    let times = anetrain_ane::time_host_passes(2048, 768, 70)?;
    for (name, time) in [
        ("copy", times.copy),
        ("look up rows", times.lookup),
        ("add to rows", times.scatter),
        ("sum gradients", times.sum),
        ("update", times.update),
        ("unpack int4", times.unpack),
    ] {
        println!(
            "{name:14} {:6.1} ms  {:.2} copies",
            1e3 * time.as_secs_f64(),
            time.div_duration_f64(times.copy)
        );
    }
    Ok(())
}
