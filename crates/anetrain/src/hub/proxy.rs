//! Chooses the proxy for an address, by the variables that Python's HTTP clients read.
//!
//! `ureq` reads them too, but prefers `ALL_PROXY`, uses `HTTP_PROXY` for https, and does not let
//! a domain in `NO_PROXY` stand for its subdomains.

use std::net::IpAddr;

use ureq::Proxy;
use url::Url;

use super::environment::setting;
use crate::{Error, Result};

/// The proxy through which to reach `url`, or `None` to connect directly.
pub fn choose(url: &Url) -> Result<Option<Proxy>> {
    let is_exempt = |(_, list): (String, String)| list.split(',').any(|entry| covers(entry, url));
    if variable("no").is_some_and(is_exempt) {
        return Ok(None);
    }
    let Some((name, address)) = variable(url.scheme()).or_else(|| variable("all")) else {
        return Ok(None);
    };
    // The proxy looks names up, since the machine behind it often cannot.
    let address = address.trim().replacen("socks5://", "socks5h://", 1);
    // The address may hold a password, so it is not shown.
    Proxy::new(&address).map(Some).map_err(|_| {
        Error::download(format!(
            "{name} is not the address of a proxy; give http://HOST:PORT or socks5://HOST:PORT"
        ))
    })
}

/// The name and value of `PREFIX_proxy`. Lower case wins over upper case.
fn variable(prefix: &str) -> Option<(String, String)> {
    let name = format!("{prefix}_proxy");
    let upper = name.to_uppercase();
    [name, upper].into_iter().find_map(|name| setting(&name).map(|value| (name, value)))
}

/// Whether one entry of `NO_PROXY` stands for `url`. It is `*`, an IP address or a range of them,
/// or a host with its subdomains and an optional port.
fn covers(entry: &str, url: &Url) -> bool {
    let entry = entry.trim().to_lowercase();
    let entry = entry.split_once("://").map_or(&*entry, |(_, rest)| rest.trim_end_matches('/'));
    let host = url.host_str().unwrap_or_default();
    let address = host.trim_matches(['[', ']']).parse().ok();
    if entry == "*" || address.is_some_and(|address| is_in_range(address, entry)) {
        return true;
    }
    let port = format!(":{}", url.port_or_known_default().unwrap_or_default());
    let domain = entry.strip_suffix(&port).unwrap_or(entry).trim_start_matches(['*', '.']);
    let subdomain = host.strip_suffix(domain).filter(|_| !domain.is_empty());
    subdomain.is_some_and(|rest| rest.is_empty() || rest.ends_with('.') && address.is_none())
}

/// Whether `range`, such as `10.0.0.0/8` or `::1`, holds `address`.
fn is_in_range(address: IpAddr, range: &str) -> bool {
    let (network, bits) = range.split_once('/').unwrap_or((range, "128"));
    let (shared, width) = match (address, network.parse()) {
        (IpAddr::V4(a), Ok(IpAddr::V4(b))) => ((a.to_bits() ^ b.to_bits()).leading_zeros(), 32),
        (IpAddr::V6(a), Ok(IpAddr::V6(b))) => ((a.to_bits() ^ b.to_bits()).leading_zeros(), 128),
        _ => return false,
    };
    bits.parse().is_ok_and(|bits: u32| shared >= bits.min(width))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_takes_domains_ports_and_ranges() {
        let cases = [
            ("*", "https://hub.example", true),
            (" Hub.Example ", "https://hub.example", true),
            ("example", "https://cdn.hub.example", true),
            (".hub.example", "https://cdn.hub.example", true),
            ("*.hub.example", "https://cdn.hub.example", true),
            ("https://hub.example/", "https://hub.example", true),
            ("hub.example", "https://github.example", false),
            ("", "https://hub.example", false),
            ("hub.example:443", "https://hub.example", true),
            ("hub.example:8080", "https://hub.example", false),
            ("10.0.0.0/8", "http://10.200.3.4", true),
            ("10.0.0.0/8", "http://11.0.0.1", false),
            ("10.0.0.1", "http://10.0.0.2", false),
            ("0.0.1", "http://10.0.0.1", false),
            ("10.0.0.1:81", "http://10.0.0.1:81", true),
            ("::1", "http://[::1]:81", true),
        ];
        for (entry, url, expected) in cases {
            assert_eq!(covers(entry, &Url::parse(url).unwrap()), expected, "{entry} for {url}");
        }
    }
}
