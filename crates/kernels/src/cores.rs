//! How many threads to use by default.

/// Every core that the process may use, but for a Mac's efficiency cores. Work is cut into equal
/// shares, so all would wait for those.
pub fn default_threads() -> usize {
    let usable = std::thread::available_parallelism().map_or(1, usize::from);
    fast_cores(sysctl).map_or(usable, |fast| fast.min(usable))
}

/// The cores of each performance level that is not named Efficiency. `ask` gives the bytes of a
/// system value. `None` if the system has no such levels.
fn fast_cores(ask: impl Fn(&str) -> Option<Vec<u8>>) -> Option<usize> {
    let number = |name: &str| Some(u32::from_ne_bytes(ask(name)?.try_into().ok()?) as usize);
    let mut cores = 0;
    for level in 0..number("hw.nperflevels")? {
        if !ask(&format!("hw.perflevel{level}.name"))?.starts_with(b"Efficiency") {
            cores += number(&format!("hw.perflevel{level}.physicalcpu"))?;
        }
    }
    (cores > 0).then_some(cores)
}

#[cfg(target_os = "macos")]
fn sysctl(name: &str) -> Option<Vec<u8>> {
    let (name, mut value) = (std::ffi::CString::new(name).ok()?, vec![0u8; 64]);
    let (into, mut length) = (value.as_mut_ptr().cast(), value.len());
    // SAFETY: the name ends in a zero, `length` is the room at `into`, and nothing is set.
    let status = unsafe {
        libc::sysctlbyname(name.as_ptr(), into, &raw mut length, std::ptr::null_mut(), 0)
    };
    value.truncate(length);
    (status == 0).then_some(value)
}

#[cfg(not(target_os = "macos"))]
fn sysctl(_: &str) -> Option<Vec<u8>> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cores_of(levels: &[(&str, u32)]) -> Option<usize> {
        fast_cores(|name| {
            let Some(rest) = name.strip_prefix("hw.perflevel") else {
                return Some((levels.len() as u32).to_ne_bytes().into());
            };
            let (level, key) = rest.split_once('.')?;
            let (title, cores) = levels[level.parse::<usize>().ok()?];
            Some(if key == "name" {
                format!("{title}\0").into()
            } else {
                cores.to_ne_bytes().into()
            })
        })
    }

    #[test]
    fn only_efficiency_cores_are_left_out() {
        assert_eq!(cores_of(&[("Performance", 4), ("Efficiency", 6)]), Some(4));
        assert_eq!(cores_of(&[("Super", 6), ("Performance", 12)]), Some(18));
        assert_eq!(cores_of(&[("Efficiency", 4)]), None);
        assert_eq!(fast_cores(|_| None), None);
    }
}
