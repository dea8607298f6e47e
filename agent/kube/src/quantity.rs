//! Kubernetes' quantities, as counts of bytes.
//!
//! k8s-openapi keeps a quantity as text, and has no parser for it.

const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

/// The bytes in `text`, rounded up. `None` if it is no quantity, is negative, or is past `i64`.
pub fn parse(text: &str) -> Option<u64> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, suffix) = text.split_at(end);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;

    let (twos, tens) = scale(suffix)?;
    let tens = tens.checked_sub(i32::try_from(fraction.len()).ok()?)?;
    let (value, power) = (digits.checked_mul(1 << twos)?, 10u128.checked_pow(tens.unsigned_abs())?);
    let bytes = if tens < 0 { value.div_ceil(power) } else { value.checked_mul(power)? };
    i64::try_from(bytes).ok().map(i64::unsigned_abs)
}

/// The powers of two and of ten that a suffix stands for.
fn scale(suffix: &str) -> Option<(usize, i32)> {
    if let Some(index) = BINARY.iter().position(|unit| *unit == suffix) {
        return Some((10 * (index + 1), 0));
    }
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
    match decimal.into_iter().zip(-3..).find(|(unit, _)| *unit == suffix) {
        Some((_, thousands)) => Some((0, 3 * thousands)),
        None => Some((0, suffix.strip_prefix(['e', 'E'])?.parse().ok()?)),
    }
}

/// `bytes` in the largest binary unit that loses nothing.
pub fn format(bytes: u64) -> String {
    match bytes.trailing_zeros() as usize / 10 {
        power if power == 0 || bytes == 0 => bytes.to_string(),
        power => format!("{}{}", bytes >> (10 * power), BINARY[power - 1]),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_spelling_gives_its_bytes() {
        let cases = [
            ("1Gi", 1 << 30),
            ("1.5Gi", 3 << 29),
            ("5G", 5_000_000_000),
            ("1073741824", 1 << 30),
            ("1e3", 1000),
            ("1E", 1_000_000_000_000_000_000),
            ("1181116006400m", 1_181_116_007),
            ("+.5k", 500),
        ];
        for (text, bytes) in cases {
            assert_eq!(parse(text), Some(bytes), "{text}");
        }
    }

    #[test]
    fn what_is_no_size_is_refused() {
        for text in ["", "Gi", "1GB", "1 Gi", "-1", "1.2.3", "8Ei", "1e99", "1e-2147483648"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }

    proptest! {
        #[test]
        fn a_formatted_size_reads_back(digits in 0u64..8, shift in 0..60, odd in 0u64..2) {
            let bytes = (digits << shift) + odd;
            prop_assert_eq!(parse(&format(bytes)), Some(bytes));
        }

        #[test]
        fn no_text_panics(text in "[-+0-9.eEKMGi]{0,50}") {
            prop_assert!(parse(&text).is_none_or(|bytes| i64::try_from(bytes).is_ok()));
        }
    }
}
