//! Remembers the secrets sent for each volume, since a driver can repeat one in any later error.

use std::{
    collections::{BTreeMap, VecDeque},
    path::Path,
    sync::{Arc, Mutex},
};

use mountwarden_core::{
    Secret, SecretMap, Setup, VolumeId,
    mask::{self, Syntax, is_secret_key},
};
use serde_json::Value;

use super::{Ledger, Scrubber};
use crate::{Credentials, lock::lock};

/// The limit for one volume's secrets, and for its tokens. The latest call's are always kept.
const VOLUME_BYTES: usize = 256 * 1024;
/// The limit for all volumes. Those that were set up longest ago are forgotten first.
const TOTAL_BYTES: usize = 16 * 1024 * 1024;
/// What keeping a value costs besides its text.
const OVERHEAD: usize = 64;
/// A shorter part of a secret is more likely a plain word than the secret in it.
const PART_MIN: usize = 6;

pub(crate) struct SentSecrets {
    volumes: Mutex<Volumes>,
    pub(crate) ledger: Ledger,
}

#[derive(Default)]
struct Volumes {
    sent: BTreeMap<VolumeId, Sent>,
    bytes: usize,
    calls: u64,
}

/// Tokens are kept apart, so that their rotation does not push out a secret that is sent once.
#[derive(Default)]
struct Sent {
    secrets: Recent,
    tokens: Recent,
    last_call: u64,
}

#[derive(Default)]
struct Recent(VecDeque<Arc<str>>);

impl SentSecrets {
    pub(crate) fn new(state_dir: Option<&Path>) -> Self {
        Self { volumes: Mutex::default(), ledger: Ledger::open(state_dir) }
    }

    /// Remembers the secrets that a call is about to carry, and returns a scrubber for them. The
    /// driver may keep them until `path` is torn down.
    pub(crate) fn note(
        &self,
        method: &str,
        setup: &Setup,
        credentials: &Credentials,
        path: Option<&Path>,
    ) -> Scrubber {
        let attributes = setup.spec.attributes.iter().chain(&setup.publish_context);
        let secrets = secrets_of(&credentials.secrets, attributes, &setup.spec.mount_options);
        let tokens =
            credentials.tokens.as_ref().map(|json| tokens_of(json.expose())).unwrap_or_default();
        let has_secrets = !(secrets.is_empty() && tokens.is_empty());
        self.ledger.set_up(&setup.spec.id, method, path.filter(|_| has_secrets));
        if has_secrets {
            lock(&self.volumes).add(&setup.spec.id, &secrets, &tokens);
        }
        Scrubber::default().with(secrets).with(tokens)
    }

    /// Adds all that is remembered of a volume to `scrubber`.
    pub(crate) fn recall(&self, volume: &VolumeId, scrubber: Scrubber) -> Scrubber {
        let scrubber = scrubber.incomplete(self.ledger.has_unknown(volume));
        match lock(&self.volumes).sent.get(volume) {
            Some(sent) => scrubber.with(sent.secrets.0.iter().chain(&sent.tokens.0).cloned()),
            None => scrubber,
        }
    }
}

impl Volumes {
    fn add(&mut self, volume: &VolumeId, secrets: &[Arc<str>], tokens: &[Arc<str>]) {
        self.calls += 1;
        let sent = self.sent.entry(volume.clone()).or_default();
        self.bytes -= sent.bytes();
        sent.secrets.add(secrets);
        sent.tokens.add(tokens);
        sent.last_call = self.calls;
        self.bytes += sent.bytes();
        while self.bytes > TOTAL_BYTES
            && let Some(oldest) = self.oldest().filter(|oldest| oldest != volume)
        {
            self.bytes -= self.sent.remove(&oldest).map_or(0, |sent| sent.bytes());
        }
    }

    fn oldest(&self) -> Option<VolumeId> {
        self.sent.iter().min_by_key(|(_, sent)| sent.last_call).map(|(volume, _)| volume.clone())
    }
}

impl Sent {
    fn bytes(&self) -> usize {
        self.secrets.bytes() + self.tokens.bytes()
    }
}

impl Recent {
    fn add(&mut self, values: &[Arc<str>]) {
        if values.is_empty() {
            return;
        }
        self.0.retain(|old| values.binary_search(old).is_err());
        self.0.extend(values.iter().cloned());
        let mut bytes = self.bytes();
        while bytes > VOLUME_BYTES && self.0.len() > values.len() {
            bytes -= self.0.pop_front().map_or(0, |old| old.len() + OVERHEAD);
        }
    }

    fn bytes(&self) -> usize {
        self.0.iter().map(|value| value.len() + OVERHEAD).sum()
    }
}

impl Scrubber {
    /// A scrubber for one call that carries these.
    pub(crate) fn of<'a>(
        secrets: &SecretMap,
        attributes: impl IntoIterator<Item = (&'a String, &'a Secret)>,
        mount_options: &[Secret],
    ) -> Self {
        Self::default().with(secrets_of(secrets, attributes, mount_options))
    }
}

fn secrets_of<'a>(
    secrets: &SecretMap,
    attributes: impl IntoIterator<Item = (&'a String, &'a Secret)>,
    mount_options: &[Secret],
) -> Vec<Arc<str>> {
    let mut found = Vec::new();
    for secret in secrets.values() {
        add_with_parts(secret.expose(), &mut found);
    }
    for (key, value) in attributes {
        let value = value.expose();
        if is_secret_key(key) && !is_switch(value) {
            add_with_parts(value, &mut found);
        }
        add_from_options(value, &mut found);
    }
    for options in mount_options {
        add_from_options(options.expose(), &mut found);
    }
    distinct(found)
}

fn is_switch(value: &str) -> bool {
    ["true", "false", "yes", "no", "0", "1"].iter().any(|word| value.eq_ignore_ascii_case(word))
}

/// A secret can be a whole file, of which a driver quotes one value.
fn add_with_parts(secret: &str, found: &mut Vec<String>) {
    found.extend([secret.to_owned(), secret.trim().to_owned()]);
    let mut parts = Vec::new();
    match serde_json::from_str(secret) {
        Ok(json) => add_strings(json, &mut parts),
        Err(_) => parts.extend(secret.lines().map(|line| {
            let value = line.split_once(['=', ':']).map_or(line, |(_, value)| value);
            unquoted(value).to_owned()
        })),
    }
    found.extend(parts.into_iter().filter(|part| part.len() >= PART_MIN));
}

fn add_strings(json: Value, found: &mut Vec<String>) {
    match json {
        Value::String(text) => found.push(text),
        Value::Array(items) => items.into_iter().for_each(|item| add_strings(item, found)),
        Value::Object(map) => map.into_iter().for_each(|(_, item)| add_strings(item, found)),
        _ => {}
    }
}

/// Finds the secrets in a list of options, so that they are known without their keys too.
fn add_from_options(options: &str, found: &mut Vec<String>) {
    for (at, _) in options.match_indices('=') {
        let key = options[..at].rsplit([',', ' ', '&', '?', ';', '=']).next().unwrap_or_default();
        if is_secret_key(key) {
            // The separator may as well be part of the password, so each reading counts.
            let rest = &options[at + 1..];
            let ends = rest.match_indices([',', ' ', '&', ';']).map(|(end, _)| end);
            let values = ends.chain([rest.len()]).take(4).map(|end| unquoted(&rest[..end]));
            found.extend(values.filter(|value| !is_switch(value)).map(str::to_owned));
        }
    }
    let secrets = mask::secrets(options.as_bytes(), Syntax::Options).into_iter();
    let values = secrets.map(|secret| unquoted(&options[secret]));
    found.extend(values.filter(|value| !is_switch(value)).map(str::to_owned));
}

fn unquoted(value: &str) -> &str {
    value.trim().trim_matches(['"', '\''])
}

/// The JSON maps each audience to a token and its expiry. Anything else is secret as a whole.
fn tokens_of(json: &str) -> Vec<Arc<str>> {
    let tokens = serde_json::from_str::<BTreeMap<String, Value>>(json).ok().and_then(|audiences| {
        audiences.values().map(|entry| Some(entry.get("token")?.as_str()?.to_owned())).collect()
    });
    distinct(tokens.unwrap_or_else(|| {
        let mut found = Vec::new();
        add_with_parts(json, &mut found);
        found
    }))
}

/// Sorted, and without blanks.
fn distinct(mut values: Vec<String>) -> Vec<Arc<str>> {
    values.sort();
    values.dedup();
    values.into_iter().filter(|value| !value.trim().is_empty()).map(Arc::from).collect()
}

#[cfg(test)]
mod tests {
    use mountwarden_core::{DriverName, VolumeHandle};

    use super::*;

    fn volume(n: usize) -> VolumeId {
        let handle = VolumeHandle::new(&n.to_string()).unwrap();
        VolumeId { driver: DriverName::new("d").unwrap(), handle }
    }

    #[test]
    fn rotating_tokens_stay_bounded_and_push_out_no_secret() {
        let mut volumes = Volumes::default();
        volumes.add(&volume(0), &["staged-once".into()], &[]);
        for n in 0..1000 {
            volumes.add(&volume(0), &[], &[format!("{n:01000}").into()]);
        }
        let sent = &volumes.sent[&volume(0)];
        assert_eq!(sent.secrets.0, ["staged-once".into()]);
        assert!(sent.tokens.bytes() <= VOLUME_BYTES);
        assert!(sent.tokens.0.back().unwrap().ends_with("999"));
    }

    #[test]
    fn past_the_limit_the_oldest_volumes_are_forgotten() {
        let (mut volumes, secret) = (Volumes::default(), [Arc::from("x".repeat(1 << 20))]);
        for n in 0..40 {
            volumes.add(&volume(n), &secret, &[]);
        }
        assert!(volumes.bytes <= TOTAL_BYTES);
        assert_eq!(volumes.bytes, volumes.sent.values().map(Sent::bytes).sum::<usize>());
        assert!(volumes.sent.contains_key(&volume(39)) && !volumes.sent.contains_key(&volume(0)));
    }

    #[test]
    fn passwords_are_found_among_options() {
        for (options, expected) in [
            ("vers=3.0,password=a,b", &["a", "a,b"][..]),
            ("--account-key=\"k3y\"", &["k3y"]),
            ("url=https://me:p@ss@host/x", &["p@ss"]),
            ("username=bob%pw,unc=//bob:other@host/x", &["other", "pw"]),
            ("secretfile=/etc/ceph/x,noatime,use_token=true", &[]),
        ] {
            let mut found = Vec::new();
            add_from_options(options, &mut found);
            assert_eq!(
                Vec::from_iter(distinct(found).iter().map(|it| &**it)),
                expected,
                "{options}"
            );
        }
    }

    #[test]
    fn the_values_in_a_secret_file_are_secrets_too() {
        for file in [r#"{"a": [{"b": "hunter2"}]}"#, "[client]\nkey = \"hunter2\"\n", "hunter2\n"] {
            let mut found = Vec::new();
            add_with_parts(file, &mut found);
            assert!(found.iter().any(|part| part == "hunter2"), "{file}");
        }
    }
}
