//! Plain HTTP in front of the API server: it logs each request, and breaks those that it is told
//! to.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Read, Write},
    net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

use serde_json::json;

use crate::{
    Fault, Rule,
    wire::{self, Endpoint},
};

/// A request that the proxy has seen.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// Such as `GET`.
    pub method: String,
    /// As it was sent, without the query.
    pub path: String,
    /// As it was sent, without the `?`.
    pub query: String,
    /// `None` while, or if, it has no answer.
    pub status: Option<u16>,
    /// What a rule did to it.
    pub fault: Option<Fault>,
}

impl Request {
    /// Whether it opens a watch.
    pub fn is_watch(&self) -> bool {
        self.query.split('&').any(|pair| pair == "watch=true" || pair == "watch=1")
    }

    /// Whether `path?query` contains `part`.
    pub fn mentions(&self, part: &str) -> bool {
        format!("{}?{}", self.path, self.query).contains(part)
    }
}

/// A listener on loopback. Dropping it ends all its connections.
pub struct Proxy {
    address: SocketAddr,
    shared: Arc<Shared>,
}

struct Shared {
    upstream: Endpoint,
    state: Mutex<State>,
    cleared: Condvar,
}

#[derive(Default)]
struct State {
    rules: Vec<Rule>,
    log: Vec<Request>,
    /// The upstream socket of each open watch, by its place in the log.
    watches: BTreeMap<usize, TcpStream>,
    /// The watches that have gone silent, by their places in the log.
    muted: Vec<usize>,
    /// How many times the rules have been cleared.
    era: u64,
    closed: bool,
}

impl Proxy {
    pub(crate) fn start(upstream: Endpoint) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a free port");
        let address = listener.local_addr().expect("it is bound");
        let shared =
            Arc::new(Shared { upstream, state: Mutex::default(), cleared: Condvar::new() });
        let accepting = shared.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !accepting.state().closed) {
                let shared = accepting.clone();
                thread::spawn(move || shared.serve(&client));
            }
        });
        Self { address, shared }
    }

    /// Where it listens.
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Adds a rule for the requests to come. The earliest that matches applies.
    pub fn add(&self, rule: Rule) {
        self.shared.state().rules.push(rule);
    }

    /// Drops all rules, and resets the requests that hang.
    pub fn clear(&self) {
        let mut state = self.shared.state();
        state.rules.clear();
        state.muted.clear();
        state.era += 1;
        self.shared.cleared.notify_all();
    }

    /// Resets the watches that are open now.
    pub fn cut_watches(&self) {
        for socket in std::mem::take(&mut self.shared.state().watches).values() {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    /// Has the watches that are open now say no more, yet stay open until [`clear`](Self::clear).
    pub fn mute_watches(&self) {
        let mut state = self.shared.state();
        for (index, socket) in std::mem::take(&mut state.watches) {
            state.muted.push(index);
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    /// Makes the API server seem away, until [`clear`](Self::clear).
    pub fn outage(&self) {
        self.add(Rule::new(Fault::Reset));
        self.cut_watches();
    }

    /// Every request so far, in order of arrival.
    pub fn requests(&self) -> Vec<Request> {
        self.shared.state().log.clone()
    }

    /// How many requests so far had this method, and `part` in `path?query`.
    pub fn count(&self, method: &str, part: &str) -> usize {
        let matches = |request: &&Request| request.method == method && request.mentions(part);
        self.shared.state().log.iter().filter(matches).count()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.state().closed = true;
        self.clear();
        self.cut_watches();
        // Wakes the thread that accepts.
        let _ = TcpStream::connect(self.address);
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self, client: &TcpStream) {
        if self.exchange(client).is_err() {
            // Closing with no linger sends a reset.
            let _ = socket2::SockRef::from(client).set_linger(Some(Duration::ZERO));
        }
    }

    fn exchange(&self, mut client: &TcpStream) -> io::Result<()> {
        client.set_nodelay(true)?;
        let (mut request, bytes) = receive(client)?;
        let mut state = self.state();
        request.fault = state.rules.iter_mut().find_map(|rule| rule.strike(&request));
        let (index, era) = (state.log.len(), state.era);
        state.log.push(request.clone());
        match request.fault {
            Some(Fault::Status(code)) => {
                state.log[index].status = Some(code);
                return client.write_all(refusal(&request, code).as_bytes());
            }
            Some(Fault::Hang) => {
                drop(self.cleared.wait_while(state, |state| state.era == era));
                return Err(io::ErrorKind::ConnectionReset.into());
            }
            Some(Fault::Reset) => return Err(io::ErrorKind::ConnectionReset.into()),
            Some(Fault::Delay(delay)) => {
                drop(state);
                thread::sleep(delay);
                state = self.state();
            }
            Some(Fault::LoseAnswer) | None => {}
        }
        // Under the lock, so that no watch slips between a new rule and the cut that follows it.
        let mut upstream = self.upstream.connect()?;
        if request.is_watch() {
            state.watches.insert(index, upstream.sock.try_clone()?);
        }
        drop(state);

        let relayed = upstream.write_all(&bytes).and_then(|()| {
            let mut start = [0; 12];
            upstream.read_exact(&mut start)?;
            self.state().log[index].status = wire::status(&start);
            if request.fault == Some(Fault::LoseAnswer) {
                return Err(io::ErrorKind::ConnectionReset.into());
            }
            io::copy(&mut start.chain(upstream), &mut client).map(drop)
        });
        self.state().watches.remove(&index);
        drop(self.cleared.wait_while(self.state(), |state| state.muted.contains(&index)));
        relayed
    }
}

/// Reads one request, and returns it with the bytes to pass on.
fn receive(client: &TcpStream) -> io::Result<(Request, Vec<u8>)> {
    let (mut reader, mut bytes) = (BufReader::new(client), Vec::new());
    while !bytes.ends_with(b"\r\n\r\n") {
        if reader.read_until(b'\n', &mut bytes)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut head = httparse::Request::new(&mut headers);
    head.parse(&bytes).map_err(io::Error::other)?;
    let length = head.headers.iter().find(|one| one.name.eq_ignore_ascii_case("content-length"));
    let length = length.and_then(|one| str::from_utf8(one.value).ok()?.parse().ok());
    let target = head.path.unwrap_or_default();
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let [method, path, query] = [head.method.unwrap_or_default(), path, query].map(str::to_owned);
    bytes.truncate(bytes.len() - 2);
    bytes.extend(b"Connection: close\r\n\r\n");
    reader.take(length.unwrap_or(0)).read_to_end(&mut bytes)?;
    Ok((Request { method, path, query, status: None, fault: None }, bytes))
}

fn refusal(request: &Request, code: u16) -> String {
    let status = json!({
        "apiVersion": "v1",
        "kind": "Status",
        "status": "Failure",
        "code": code,
        "message": "injected by the test's proxy",
    });
    let (code, body) = match code {
        410 if request.is_watch() => (200, json!({"type": "ERROR", "object": status})),
        _ => (code, status),
    };
    let retry = if code == 429 { "Retry-After: 1\r\n" } else { "" };
    format!(
        "HTTP/1.1 {code} Injected\r\nContent-Type: application/json\r\n{retry}\
         Connection: close\r\n\r\n{body}\n"
    )
}
