//! Apple's BLAS, the only public way to the matrix unit of its processors.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::LazyLock;

use crate::panels::Strided;

const ROW_MAJOR: c_int = 101;
const PLAIN: c_int = 111;
const TRANSPOSED: c_int = 112;

#[link(name = "Accelerate", kind = "framework")]
unsafe extern "C" {
    fn cblas_sgemm(
        order: c_int,
        transpose_a: c_int,
        transpose_b: c_int,
        m: c_int,
        n: c_int,
        k: c_int,
        alpha: f32,
        a: *const f32,
        lda: c_int,
        b: *const f32,
        ldb: c_int,
        beta: f32,
        c: *mut f32,
        ldc: c_int,
    );
}

/// A matrix's transpose flag and leading dimension, if BLAS can describe it.
fn describe(matrix: Strided, rows: usize, columns: usize) -> Option<(c_int, c_int)> {
    let (is_transposed, leading) = matrix.leading_dimension(rows, columns)?;
    Some((if is_transposed { TRANSPOSED } else { PLAIN }, leading.try_into().ok()?))
}

/// Lets BLAS use other threads for the calls that this thread makes, or keeps it to this one.
/// Systems before macOS 15 have no such setting.
pub fn set_threaded(is_threaded: bool) {
    type SetThreading = unsafe extern "C" fn(c_uint) -> c_int;
    const MULTI_THREADED: c_uint = 0;
    const SINGLE_THREADED: c_uint = 1;
    static SET_THREADING: LazyLock<Option<SetThreading>> = LazyLock::new(|| {
        // SAFETY: the name ends in a zero. The result is null, or a function of this signature.
        unsafe {
            let address = libc::dlsym(libc::RTLD_DEFAULT, c"BLASSetThreading".as_ptr());
            std::mem::transmute::<*mut c_void, Option<SetThreading>>(address)
        }
    });
    if let Some(set_threading) = *SET_THREADING {
        // SAFETY: it takes either constant, and only sets a thread-local variable.
        unsafe { set_threading(if is_threaded { MULTI_THREADED } else { SINGLE_THREADED }) };
    }
}

/// Writes or adds `factor · a · b` to the row-major `out`. Returns false, having done nothing, if BLAS
/// cannot describe the operands.
///
/// # Safety
/// The matrices must be valid as `[m, k]`, `[k, n]` and `[m, n]`, none of them empty.
pub unsafe fn sgemm(
    [m, n, k]: [usize; 3],
    factor: f32,
    [a, b, out]: [Strided; 3],
    accumulate: bool,
) -> bool {
    let layouts = [describe(a, m, k), describe(b, k, n), describe(out, m, n)];
    let ([Some((flag_a, lda)), Some((flag_b, ldb)), Some((PLAIN, ldc))], [Ok(m), Ok(n), Ok(k)]) =
        (layouts, [m, n, k].map(c_int::try_from))
    else {
        return false;
    };
    let beta = if accumulate { 1.0 } else { 0.0 };
    cblas_sgemm(
        ROW_MAJOR, flag_a, flag_b, m, n, k, factor, a.data, lda, b.data, ldb, beta, out.data, ldc,
    );
    true
}
