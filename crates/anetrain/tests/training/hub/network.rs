//! Redirects, a busy hub and proxies. Every server here is our own, on the loopback interface.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use super::{EVAL, PLAN, assert_says, published};
use crate::mock_hub::{Reply, Request, Server, TOKEN};
use crate::project::finish;

fn has_token(request: &Request) -> bool {
    format!("{request:?}").contains(TOKEN)
}

#[test]
fn the_token_goes_to_the_hub_and_not_to_its_storage() {
    let (project, hub, _) = published();
    hub.tamper(|request, reply| {
        if request.path.contains("renamed") {
            *reply = Reply::new(307).with("Location", request.path.replace("renamed", "small"));
        }
    });
    let (_, requests) = hub.run(&project, &EVAL.replace("small", "renamed"), 0);
    assert!(requests.iter().all(has_token));
    let requests = hub.storage.take_requests();
    assert!(!requests.is_empty() && !requests.iter().any(has_token));
}

#[test]
fn each_kind_of_redirect_leads_to_another_host_without_the_token() {
    let (project, hub, _) = published();
    // An address may leave its scheme out.
    for (status, scheme) in [(301, "http:"), (302, ""), (303, "http:"), (307, ""), (308, "http:")] {
        let target = hub.server.address.replace("http:", scheme);
        let mirror = Server::start(move |request| {
            Reply::new(status).with("Location", format!("{target}{}", request.path))
        });
        finish(hub.command(&project, EVAL).env("HF_ENDPOINT", &mirror.address), 0);
        assert!(mirror.take_requests().iter().all(has_token));
        let requests = hub.server.take_requests();
        assert!(!requests.is_empty() && !requests.iter().any(has_token), "{status}");
        std::fs::remove_dir_all(project.path("cache")).unwrap();
    }
}

#[test]
fn redirects_in_a_circle_are_an_error() {
    let (project, hub, _) = published();
    hub.tamper(|request, reply| *reply = Reply::new(308).with("Location", &request.path));
    assert_says(&hub.run(&project, PLAN, 1).0, &["without end"]);
}

#[test]
fn a_busy_hub_is_asked_again_after_the_time_that_it_names() {
    let (project, hub, _) = published();
    let mut busy = vec![
        ("GET", ".safetensors", Reply::new(429).with("RateLimit", "\"resolvers\";r=0;t=2"), 2),
        ("GET", "config.json", Reply::new(503), 1),
        ("HEAD", "config.json", Reply::new(429).with("Retry-After", 2), 2),
    ];
    let (record, waits) = channel();
    let mut refused: Option<(Instant, u64)> = None;
    hub.tamper(move |request, reply| {
        if let Some((since, seconds)) = refused.take() {
            record.send(since.elapsed() >= Duration::from_secs(seconds)).unwrap();
        }
        if let Some((.., answer, seconds)) = busy.pop_if(|next| request.is(next.0, next.1)) {
            (*reply, refused) = (answer, Some((Instant::now(), seconds)));
        }
    });
    hub.run(&project, EVAL, 0);
    assert_eq!(waits.try_iter().collect::<Vec<_>>(), [true; 3]);
}

#[test]
fn a_hub_that_stays_busy_is_given_up() {
    let (project, hub, _) = published();
    for (seconds, tries) in [(0, 6), (86_400, 1)] {
        hub.tamper(move |_, reply| *reply = Reply::new(429).with("Retry-After", seconds));
        let (stderr, requests) = hub.run(&project, PLAN, 1);
        assert_says(&stderr, &["429", "try again later"]);
        assert_eq!(requests.len(), tries);
    }
}

#[test]
fn the_proxy_is_chosen_as_python_chooses_it() {
    let (project, hub, _) = published();
    let [right, wrong] = [(); 2].map(|()| Server::start(|_| Reply::new(407)));
    let (yes, no) = (right.address.as_str(), wrong.address.as_str());
    let cases: [(&[(&str, &str)], bool); 7] = [
        (&[("HTTP_PROXY", yes), ("ALL_PROXY", no), ("HTTPS_PROXY", no)], true),
        (&[("http_proxy", yes), ("HTTP_PROXY", no)], true),
        (&[("ALL_PROXY", yes), ("NO_PROXY", "hub.example")], true),
        (&[("HTTPS_PROXY", no)], false),
        (&[("HTTP_PROXY", no), ("NO_PROXY", "hub.example, 127.0.0.1")], false),
        (&[("ALL_PROXY", no), ("no_proxy", "*")], false),
        (&[("ALL_PROXY", "ftp://never-read"), ("NO_PROXY", "127.0.0.0/8")], false),
    ];
    for (variables, is_proxied) in cases {
        let _ = std::fs::remove_dir_all(project.path("cache"));
        finish(hub.command(&project, PLAN).envs(variables.iter().copied()), is_proxied.into());
        assert_eq!(right.take_requests().is_empty(), !is_proxied, "{variables:?}");
        assert_eq!(hub.server.take_requests().is_empty(), is_proxied, "{variables:?}");
        assert!(wrong.take_requests().is_empty(), "{variables:?}");
    }
    let mut command = hub.command(&project, EVAL);
    let (_, stderr) = finish(command.env("HTTP_PROXY", "ftp://me:secret@127.0.0.1"), 1);
    assert!(stderr.contains("HTTP_PROXY") && !stderr.contains("secret"), "{stderr}");
}

/// A SOCKS5 proxy to ports on the loopback interface. Gives its address, and each port asked for.
fn socks_proxy() -> (String, Receiver<u16>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("socks5://{}", listener.local_addr().unwrap());
    let (record, ports) = channel();
    std::thread::spawn(move || {
        for client in listener.incoming().map(Result::unwrap) {
            let port = socks_handshake(&client);
            record.send(port).unwrap();
            let server = TcpStream::connect(("127.0.0.1", port)).unwrap();
            let copies = (server.try_clone().unwrap(), client.try_clone().unwrap());
            for (from, to) in [(client, server), copies] {
                std::thread::spawn(move || {
                    let _ = io::copy(&mut &from, &mut &to);
                    let _ = to.shutdown(Shutdown::Write);
                });
            }
        }
    });
    (address, ports)
}

/// RFC 1928, without authentication.
fn socks_handshake(mut client: &TcpStream) -> u16 {
    let mut reader = client;
    let mut read = |count: u8| {
        let mut bytes = vec![0; count.into()];
        reader.read_exact(&mut bytes).unwrap();
        bytes
    };
    let methods = read(2)[1];
    read(methods);
    client.write_all(&[5, 0]).unwrap();
    let is_name = read(4)[3] == 3;
    let host_length = if is_name { read(1)[0] } else { 4 };
    read(host_length);
    let port = u16::from_be_bytes(read(2).try_into().unwrap());
    client.write_all(&[5, 0, 0, 1, 127, 0, 0, 1, 0, 0]).unwrap();
    port
}

#[test]
fn a_socks_proxy_carries_every_request() {
    let (project, hub, _) = published();
    let (proxy, ports) = socks_proxy();
    finish(hub.command(&project, EVAL).env("ALL_PROXY", proxy), 0);
    let requests = hub.server.take_requests().len() + hub.storage.take_requests().len();
    assert_eq!(ports.try_iter().count(), requests);
}
