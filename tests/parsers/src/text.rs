//! The parsers of what people and drivers write.

use mountwarden_csi::scrub_message;
use mountwarden_kube::{check_manifest, format_quantity, parse_quantity};

use crate::{Target, from_windows, texts};

const SECRET: &str = "
---
apiVersion: v1
kind: Secret
metadata: {name: last}
stringData: {password: swordfish-0451}
";

/// A refusal is one short line, a Secret never shows, and how a file was saved makes no difference.
pub(crate) const MANIFEST: Target = Target {
    name: "manifest",
    check: |input| {
        let objects = match check_manifest(input) {
            Ok(objects) => objects,
            Err(error) => {
                assert!(error.len() < 2000 && !error.contains(char::is_control), "{error:?}");
                return false;
            }
        };
        let is_plain = |&byte: &u8| byte == b'\n' || (b' '..=b'~').contains(&byte);
        if input.iter().all(is_plain) {
            assert_eq!(check_manifest(&from_windows(input)).as_ref(), Ok(&objects));
        }
        let (Ok(shown) | Err(shown)) = check_manifest(&[input, SECRET.as_bytes()].concat());
        assert!(objects.contains("swordfish") || !shown.contains("swordfish-0451"), "{shown}");
        true
    },
    samples: || {
        texts(&[
            include_str!("../../../deploy/examples/reader.yaml"),
            include_str!("../../../deploy/examples/scratch.yaml"),
            include_str!("../../../deploy/examples/storage.yaml"),
            r#"{"apiVersion":"v1","kind":"List","items":[{"kind":"Secret","metadata":{"name":"s"}}]}"#,
            "kind: CSIDriver\nmetadata:\n  <<: &a {name: d}\n  labels: *a\nspec: {attachRequired: no}",
        ])
    },
};

/// A quantity agrees with floating-point arithmetic, and survives being written back.
pub(crate) const QUANTITY: Target = Target {
    name: "quantity",
    check: |input| {
        let text = String::from_utf8_lossy(input);
        let Some(bytes) = parse_quantity(&text) else { return false };
        let estimate = estimate(&text).expect("it is a number with a unit");
        let error = 1e-9 * estimate;
        assert!((estimate - error..=estimate + error + 1.0).contains(&(bytes as f64)), "{bytes}");
        assert_eq!(parse_quantity(&format_quantity(bytes)), Some(bytes));
        true
    },
    samples: || texts(&["1.5Gi", "64Mi", "+.5k", "12e3", "1181116006400m", "7Ei"]),
};

fn estimate(text: &str) -> Option<f64> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let factor = match &text.as_bytes()[number.len()..] {
        [] => 1.0,
        [unit, b'i'] => 1024_f64.powi(1 + "KMGTPE".find(char::from(*unit))? as i32),
        [unit] => 1000_f64.powi("num_kMGTPE".find(char::from(*unit))? as i32 - 3),
        _ => return None,
    };
    Some(number.parse::<f64>().ok()? * factor)
}

/// Whatever surrounds a secret, it is masked, and the message is one short line.
///
/// The input's first line is the secret, which goes into the middle of the rest.
pub(crate) const SCRUBBER: Target = Target {
    name: "scrubber",
    check: |input| {
        let text = String::from_utf8_lossy(input);
        let Some((secret, prose)) = text.split_once('\n') else { return false };
        let (before, after) = prose.split_at(prose.floor_char_boundary(prose.len() / 2));
        // No mask or escape has this mark, so none can spell the secret by chance.
        let secret = format!("§§{secret}§");
        let shown = scrub_message(&secret, &format!("{before}{secret}{after}"));
        assert!(shown.len() <= 1100 && !shown.contains(char::is_control), "{shown:?}");
        assert!(shown.matches('§').count() <= prose.matches('§').count(), "{shown}");
        true
    },
    samples: || {
        texts(&[
            "hunter2\nmount -o password=x,ro failed: aHVudGVyMg== %68%75 \\x68\\u0075 [104 117]",
            "correct horse battery\nBearer eyJhbG.eyJzdW.c2ln\t68756e74657232\n\u{202e}",
        ])
    },
};
