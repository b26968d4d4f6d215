//! Moves whole rows between matrices, by index.

use anetrain_kernels::pool::{Pool, share};
use anetrain_kernels::simd::Simd;
use anetrain_kernels::{Panels, Weight};

/// Row `i` of `out` becomes row `rows[i]` of `table`. Spare rows repeat the last, to stay finite.
pub(crate) unsafe fn gather<S: Simd>(pool: &Pool, table: Weight, rows: &[u32], out: Panels) {
    pool.split(out.panels::<S>(), 4 * out.columns * S::LANES, |panels| {
        for row in panels.start * S::LANES..panels.end * S::LANES {
            let source = rows[row.min(rows.len() - 1)] as usize;
            table.copy_row::<S>(source, out.element::<S>(row, 0), out.column_step::<S>());
        }
    });
}

/// Row `rows[i]` of `table` becomes row `i` of `from`.
pub(crate) unsafe fn scatter<S: Simd>(from: Panels, rows: &[u32], table: Panels) {
    for (source, &row) in rows.iter().enumerate() {
        for column in 0..from.columns {
            *table.element::<S>(row as usize, column) = *from.element::<S>(source, column);
        }
    }
}

/// Adds row `i` of `from` to the row of `table` that is item `i` of `rows`, if there is one.
/// Returns the growth of the table's sum of squares.
pub(crate) unsafe fn scatter_add<S: Simd>(
    pool: &Pool,
    from: Panels,
    rows: impl ExactSizeIterator<Item = Option<usize>> + Clone + Sync,
    table: Panels,
) -> f64 {
    // Rows may repeat, so tasks take columns.
    let tasks = pool.tasks_for(from.columns.div_ceil(16), 64 * rows.len());
    pool.sum(tasks, |task| {
        let (columns, mut growth) = (share(from.columns, 16, tasks, task), 0.0);
        for (source, row) in rows.clone().enumerate() {
            let Some(row) = row else { continue };
            for column in columns.clone() {
                let sum = table.element::<S>(row, column);
                let before = f64::from(*sum);
                *sum += *from.element::<S>(source, column);
                growth += f64::from(*sum).powi(2) - before.powi(2);
            }
        }
        growth
    })
}
