//! Waits until a file is on its disk, as far as the file system can say.

use std::fs::File;
use std::io;

use rustix::io::Errno;

/// Like `File::sync_all`. On a Mac that asks the drive to empty its cache, which an SMB share cannot
/// do, so a plain `fsync` is the second choice.
pub fn sync_file(file: &File) -> io::Result<()> {
    first_supported([&|| file.sync_all(), &|| Ok(rustix::fs::fsync(file)?)])
}

/// The result of the first call that the file system supports. With none, there is nothing to wait for.
fn first_supported(ways: [&dyn Fn() -> io::Result<()>; 2]) -> io::Result<()> {
    let is_unsupported = |error: &io::Error| {
        let unsupported =
            [Errno::NOTSUP, Errno::OPNOTSUPP, Errno::INVAL, Errno::NOTTY, Errno::NODEV];
        Errno::from_io_error(error).is_some_and(|errno| unsupported.contains(&errno))
    };
    let mut results = ways.into_iter().map(|way| way());
    results.find(|result| !result.as_ref().is_err_and(is_unsupported)).unwrap_or(Ok(()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unsupported_sync_falls_back_and_a_real_failure_is_kept() {
        let fails = |errno: Errno| move || Err(errno.into());
        assert!(first_supported([&fails(Errno::NOTSUP), &|| Ok(())]).is_ok());
        assert!(first_supported([&fails(Errno::NOTSUP), &fails(Errno::IO)]).is_err());
        assert!(first_supported([&fails(Errno::NOSPC), &|| Ok(())]).is_err());
        sync_file(&tempfile::tempfile().unwrap()).unwrap();
    }
}
