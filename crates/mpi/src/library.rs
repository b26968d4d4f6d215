//! Open MPI's C interface. All of this crate's `unsafe` is here.
//!
//! Open MPI's handles are the addresses of its global symbols. The calls below have kept their
//! types through versions 3 to 5, which share the library version 40.

use std::env;
use std::ffi::{CStr, OsString, c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::{Error, Result};

/// A Mac's loader does not look in Homebrew's folders, nor Fedora's in Open MPI's.
const PLACES: &[&str] = if cfg!(target_os = "macos") {
    &[
        "libmpi.40.dylib",
        "/opt/homebrew/opt/open-mpi/lib/libmpi.dylib",
        "/usr/local/opt/open-mpi/lib/libmpi.dylib",
        "/usr/local/lib/libmpi.40.dylib",
    ]
} else {
    &["libmpi.so.40", "/usr/lib64/openmpi/lib/libmpi.so.40", "/usr/local/lib/libmpi.so.40"]
};

const THREAD_SERIALIZED: c_int = 2;
const IN_PLACE: *const c_void = ptr::without_provenance(1);
const MAX_ERROR_STRING: usize = 256;

/// The most elements in one call. It bounds MPI's scratch memory, and a count is a C `int`.
const PIECE: usize = 1 << 22;

type Handle = *mut c_void;

/// Calls a function of the library by name, and checks the code that it returns.
macro_rules! call {
    ($mpi:expr, $name:ident($($argument:expr => $kind:ty),*)) => {{
        let name = stringify!($name);
        let function = $mpi.library.get::<unsafe extern "C" fn($($kind),*) -> c_int>(name.as_bytes());
        let function = function.map_err(|error| Error::Missing(error.to_string()))?;
        $mpi.check(name, function($($argument),*))
    }};
}

/// Which of two independent orders of calls a call belongs to.
#[derive(Clone, Copy, Debug)]
pub enum Channel {
    /// Training.
    Work,
    /// Leaving, which a rank that fails does while the others still work.
    Farewell,
}

/// A barrier that this rank has reached.
#[derive(Debug)]
pub struct Barrier(Handle);

/// A type that Open MPI can add up.
///
/// # Safety
///
/// `SYMBOL` must name Open MPI's datatype of the same layout.
pub unsafe trait Number {
    /// The global symbol of its datatype.
    const SYMBOL: &str;
}

// SAFETY: this is C's `float`.
unsafe impl Number for f32 {
    const SYMBOL: &str = "ompi_mpi_float";
}

// SAFETY: this is C's `double`.
unsafe impl Number for f64 {
    const SYMBOL: &str = "ompi_mpi_double";
}

/// The loaded library, which is never unloaded: its threads and exit handlers outlive us.
#[derive(Debug)]
pub struct Loaded {
    library: ManuallyDrop<Library>,
}

impl Loaded {
    /// Finds Open MPI. It starts nothing.
    pub fn open() -> Result<Self> {
        let places: Vec<OsString> = match env::var_os("ANETRAIN_MPI_LIBRARY") {
            Some(path) => vec![path],
            None => PLACES.iter().map(Into::into).collect(),
        };
        // SAFETY: the library's initialisers are trusted as any linked library's are. Its plug-ins
        // need its symbols to be global.
        let open = |place| unsafe { Library::open(Some(place), RTLD_NOW | RTLD_GLOBAL) };
        let retry = |found: Result<_, _>, place| found.or_else(|first| open(place).or(Err(first)));
        let found = places[1..].iter().fold(open(&places[0]), retry);
        let library = found.map_err(|error| Error::Missing(error.to_string()))?;
        let loaded = Self { library: ManuallyDrop::new(library) };
        match loaded.handle("ompi_mpi_comm_world") {
            Ok(_) => Ok(loaded),
            Err(_) => Err(Error::Missing("the library that was found is not Open MPI's".into())),
        }
    }

    /// Joins the other ranks. Open MPI ends a process that does this twice.
    pub fn start(self) -> Result<Started> {
        let (work, errors_return) =
            (self.handle("ompi_mpi_comm_world")?, self.handle("ompi_mpi_errors_return")?);
        let (mut threading, mut rank, mut size, mut farewell) = (0, 0, 0, ptr::null_mut());
        // SAFETY: the types are those of `mpi.h`, the command line may be null, and every other
        // pointer is a handle or a live local.
        unsafe {
            call!(self, MPI_Init_thread(
                ptr::null_mut() => *mut c_int, ptr::null_mut() => *mut c_void,
                THREAD_SERIALIZED => c_int, &mut threading => *mut c_int
            ))?;
            call!(self, MPI_Comm_set_errhandler(work => Handle, errors_return => Handle))?;
            call!(self, MPI_Comm_rank(work => Handle, &mut rank => *mut c_int))?;
            call!(self, MPI_Comm_size(work => Handle, &mut size => *mut c_int))?;
            call!(self, MPI_Comm_dup(work => Handle, &mut farewell => *mut Handle))?;
        }
        if threading < THREAD_SERIALIZED {
            return Err(Error::Missing("this Open MPI was built without threads".into()));
        }
        Ok(Started { mpi: self, rank: rank as usize, size: size as usize, work, farewell })
    }

    fn handle(&self, symbol: &str) -> Result<Handle> {
        // SAFETY: only the symbol's address is taken.
        let symbol = unsafe { self.library.get::<Handle>(symbol.as_bytes()) };
        Ok(symbol.map_err(|error| Error::Missing(error.to_string()))?.into_raw())
    }

    fn check(&self, call: &'static str, code: c_int) -> Result<()> {
        type Describe = unsafe extern "C" fn(c_int, *mut u8, *mut c_int) -> c_int;
        if code == 0 {
            return Ok(());
        }
        let (mut text, mut length) = ([0; MAX_ERROR_STRING + 1], 0);
        // SAFETY: the type is that of `mpi.h`, and `text` has the room that it asks for.
        unsafe {
            if let Ok(describe) = self.library.get::<Describe>(b"MPI_Error_string") {
                describe(code, text.as_mut_ptr(), &mut length);
            }
        }
        let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
        Err(Error::Call { call, cause: format!("{text} (code {code})") })
    }
}

/// Open MPI between its start and its end.
#[derive(Debug)]
pub struct Started {
    mpi: Loaded,
    pub rank: usize,
    pub size: usize,
    work: Handle,
    farewell: Handle,
}

// SAFETY: Open MPI has agreed to calls from any thread, one at a time, which `&mut self` ensures.
unsafe impl Send for Started {}

impl Started {
    /// Replaces each value with its sum over all ranks.
    pub fn sum<T: Number>(&mut self, values: &mut [T]) -> Result<()> {
        let (datatype, sum) = (self.mpi.handle(T::SYMBOL)?, self.mpi.handle("ompi_mpi_op_sum")?);
        for piece in values.chunks_mut(PIECE) {
            // SAFETY: `piece` holds that many values of that type, and the call blocks.
            unsafe {
                call!(self.mpi, MPI_Allreduce(
                    IN_PLACE => *const c_void, piece.as_mut_ptr() => *mut T,
                    piece.len() as c_int => c_int, datatype => Handle, sum => Handle,
                    self.work => Handle
                ))?;
            }
        }
        Ok(())
    }

    /// Gives every rank the bytes of rank `from`.
    pub fn broadcast(&mut self, channel: Channel, from: usize, bytes: &mut [u8]) -> Result<()> {
        let datatype = self.mpi.handle("ompi_mpi_byte")?;
        for piece in bytes.chunks_mut(PIECE) {
            // SAFETY: `piece` holds that many bytes, and the call blocks.
            unsafe {
                call!(self.mpi, MPI_Bcast(
                    piece.as_mut_ptr() => *mut u8, piece.len() as c_int => c_int,
                    datatype => Handle, from as c_int => c_int, self.communicator(channel) => Handle
                ))?;
            }
        }
        Ok(())
    }

    /// Tells the other ranks that this one is here, and does not wait for them.
    pub fn arrive(&mut self, channel: Channel) -> Result<Barrier> {
        let (communicator, mut request) = (self.communicator(channel), ptr::null_mut());
        // SAFETY: the request is a handle to Open MPI's own memory, and no buffer of ours is lent.
        unsafe {
            call!(self.mpi, MPI_Ibarrier(communicator => Handle, &mut request => *mut Handle))
        }?;
        Ok(Barrier(request))
    }

    /// Whether every rank has reached the barrier.
    pub fn have_all_arrived(&mut self, barrier: &mut Barrier) -> Result<bool> {
        let mut done = 0;
        // SAFETY: the request came from `arrive`, and Open MPI nulls it when it frees it. A null
        // status is `MPI_STATUS_IGNORE`.
        unsafe {
            call!(self.mpi, MPI_Test(
                &mut barrier.0 => *mut Handle, &mut done => *mut c_int,
                ptr::null_mut() => *mut c_void
            ))?;
        }
        Ok(done != 0)
    }

    /// Waits for every rank to end too.
    pub fn end(self) -> Result<()> {
        // SAFETY: `self` is consumed, so no call follows this one.
        unsafe { call!(self.mpi, MPI_Finalize()) }
    }

    fn communicator(&self, channel: Channel) -> Handle {
        match channel {
            Channel::Work => self.work,
            Channel::Farewell => self.farewell,
        }
    }
}
