//! Who may call the server.
//!
//! Any web page can have a browser send requests to this machine. Those carry the page's `Origin`, or,
//! if its name has been pointed at 127.0.0.1, that name as their `Host`.

use std::net::IpAddr;

use hyper::header::{AUTHORIZATION, HOST, HeaderValue, ORIGIN};
use hyper::http::uri::Authority;
use hyper::{HeaderMap, StatusCode};
use subtle::ConstantTimeEq;

use super::ServeOptions;
use super::refusal::Refusal;
use crate::{Error, Result};

pub struct Access {
    /// If not, its names are unknown, and the key alone keeps strangers out.
    is_loopback: bool,
    key: Option<String>,
    origins: Vec<String>,
}

impl Access {
    pub fn new(host: IpAddr, options: &ServeOptions) -> Result<Self> {
        let (is_loopback, key) = (host.is_loopback(), options.api_key.clone());
        if key
            .as_ref()
            .is_some_and(|key| key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()))
        {
            return Err(Error::options(
                "the key must be printable ASCII with no spaces, and not empty",
            ));
        }
        if !is_loopback && key.is_none() {
            return Err(Error::options(format!(
                "--host {host} would let other machines in, so it needs a key; set ANETRAIN_API_KEY, or give --api-key"
            )));
        }
        let origin = |given: &String| {
            let origin = given.trim_end_matches('/').to_ascii_lowercase();
            let is_origin = origin
                .split_once("://")
                .is_some_and(|(_, rest)| rest.parse::<Authority>().is_ok() && !rest.contains('*'));
            is_origin.then_some(origin).ok_or_else(|| {
                Error::options(format!(
                    "--allow-origin takes an origin such as http://localhost:3000, not {given:?}"
                ))
            })
        };
        Ok(Self {
            is_loopback,
            key,
            origins: options.allow_origin.iter().map(origin).collect::<Result<_>>()?,
        })
    }

    /// Checks `Host` and `Origin`. Returns the origin, if the request has one.
    pub fn check_source(&self, headers: &HeaderMap) -> Result<Option<HeaderValue>, Refusal> {
        let forbidden = |message| Err(Refusal::new(StatusCode::FORBIDDEN, "forbidden", message));
        let host = headers.get(HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
        if self.is_loopback && !names_this_machine(host) {
            return forbidden(
                "this server answers only as localhost or 127.0.0.1; to be reached by another name, start it with --host and a key",
            );
        }
        let Some(origin) = headers.get(ORIGIN) else { return Ok(None) };
        let text = origin.to_str().unwrap_or_default().to_ascii_lowercase();
        let is_own = text.strip_prefix("http://").is_some_and(|it| it.eq_ignore_ascii_case(host));
        if !is_own && !self.origins.contains(&text) {
            return forbidden(
                "this server takes no requests from web pages; to let one in, start it with --allow-origin",
            );
        }
        Ok(Some(origin.clone()))
    }

    pub fn check_key(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let Some(key) = &self.key else { return Ok(()) };
        let header = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        match header.and_then(|value| value.split_once(' ')) {
            Some((scheme, given))
                if scheme.eq_ignore_ascii_case("bearer")
                    && bool::from(given.as_bytes().ct_eq(key.as_bytes())) =>
            {
                Ok(())
            }
            _ => Err(Refusal::new(
                StatusCode::UNAUTHORIZED,
                "invalid_api_key",
                "the key is missing or wrong; send the server's as `Authorization: Bearer KEY`",
            )),
        }
    }
}

/// With any port, as a tunnel changes that.
fn names_this_machine(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost")
            || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    })
}
