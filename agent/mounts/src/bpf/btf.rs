//! Finds where the running kernel keeps its structs' fields.
//!
//! Rust has no CO-RE relocations, aya does not expose members, and the one crate that fits is under
//! the LGPL. A general parser also builds all of the kernel's 100,000 types, while this only notes
//! where each starts.

const HEADER_SIZE: usize = 12;
const MEMBER_SIZE: usize = 12;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
/// How deeply unnamed members may nest.
const DEEPEST: u8 = 8;

/// A kernel's type information.
pub(crate) struct Btf<'a> {
    /// Each type's bytes, by its id less one.
    types: Vec<&'a [u8]>,
    /// The structs alone.
    structs: Vec<&'a [u8]>,
    strings: &'a [u8],
}

impl<'a> Btf<'a> {
    /// `None` if `data` is not BTF of this machine's byte order, or has an unknown kind of type.
    pub(crate) fn parse(data: &'a [u8]) -> Option<Self> {
        data.strip_prefix(&0xeb9f_u16.to_ne_bytes())?;
        let body = data.get(word(data, 1)? as usize..)?;
        let section =
            |at| body.get(word(data, at)? as usize..)?.get(..word(data, at + 1)? as usize);
        let mut this = Self { types: Vec::new(), structs: Vec::new(), strings: section(4)? };
        let mut rest = section(2)?;
        while !rest.is_empty() {
            let (kind, count) = kind_and_count(rest)?;
            let one;
            (one, rest) = rest.split_at_checked(HEADER_SIZE + trailer_size(kind, count)?)?;
            this.types.push(one);
            if kind == STRUCT {
                this.structs.push(one);
            }
        }
        Some(this)
    }

    /// The size of `struct name`.
    pub(super) fn size(&self, name: &str) -> Option<u32> {
        word(self.named(name).next()?, 2)
    }

    /// The byte offset of `struct.field`, or of `struct.field.inner`.
    pub(crate) fn offset(&self, path: &str) -> Option<u32> {
        let (name, fields) = path.split_once('.')?;
        self.named(name).find_map(|outer| {
            let descend = |(offset, within), field| {
                let (further, inner) = self.member(within, field, DEEPEST)?;
                Some((offset + further, inner))
            };
            Some(fields.split('.').try_fold((0, outer), descend)?.0)
        })
    }

    fn named(&self, name: &str) -> impl Iterator<Item = &'a [u8]> {
        self.structs.iter().copied().filter(move |one| self.is_named(one, name))
    }

    /// A member's offset and type. Members of unnamed structs and unions count as their parent's.
    fn member(&self, within: &[u8], name: &str, depth: u8) -> Option<(u32, &'a [u8])> {
        kind_and_count(within).filter(|&(kind, _)| kind == STRUCT || kind == UNION)?;
        within[HEADER_SIZE..].chunks_exact(MEMBER_SIZE).find_map(|member| {
            let inner = *self.types.get(word(member, 1)?.checked_sub(1)? as usize)?;
            // The top byte may hold a bit field's width.
            let offset = (word(member, 2)? & 0x00ff_ffff) / 8;
            if self.is_named(member, "") {
                let (further, inner) = self.member(inner, name, depth.checked_sub(1)?)?;
                Some((offset + further, inner))
            } else {
                self.is_named(member, name).then_some((offset, inner))
            }
        })
    }

    /// Types and members both start with their name's offset.
    fn is_named(&self, item: &[u8], name: &str) -> bool {
        let text = word(item, 0).and_then(|at| self.strings.get(at as usize..));
        text.is_some_and(|text| {
            text.get(name.len()) == Some(&0) && text.starts_with(name.as_bytes())
        })
    }
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    match *bytes.get(index * 4..)? {
        [a, b, c, d, ..] => Some(u32::from_ne_bytes([a, b, c, d])),
        _ => None,
    }
}

fn kind_and_count(one: &[u8]) -> Option<(u32, usize)> {
    word(one, 1).map(|info| ((info >> 24) & 0x7f, (info & 0x00ff_ffff) as usize))
}

/// How many bytes follow a type's header, by the kinds of `linux/btf.h`.
fn trailer_size(kind: u32, count: usize) -> Option<usize> {
    Some(match kind {
        // Pointer, forward declaration, typedef, qualifiers, function, float, type tag.
        2 | 7..=12 | 16 | 18 => 0,
        // Integer, variable, declaration tag.
        1 | 14 | 17 => 4,
        // Array.
        3 => 12,
        // Enum, prototype.
        6 | 13 => 8 * count,
        // Also data section and 64-bit enum.
        STRUCT | UNION | 15 | 19 => 12 * count,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// `int`, `union { int b; }`, and `struct s { int a; union { int b; }; }`.
    fn sample() -> Vec<u8> {
        let types = [
            &[0, 1 << 24, 4, 32][..],
            &[0, (UNION << 24) | 1, 4, 5, 1, 0],
            &[1, (STRUCT << 24) | 2, 8, 3, 1, 0, 0, 2, 32],
        ]
        .concat();
        let (size, strings) = (4 * types.len() as u32, b"\0s\0a\0b\0");
        let words = [24, 0, size, size, strings.len() as u32].into_iter().chain(types);
        let start = 0xeb9f_u16.to_ne_bytes().into_iter().chain([1, 0]);
        start.chain(words.flat_map(u32::to_ne_bytes)).chain(*strings).collect()
    }

    #[test]
    fn fields_are_found_through_unnamed_unions() {
        let data = sample();
        let btf = Btf::parse(&data).unwrap();
        assert_eq!(btf.size("s"), Some(8));
        assert_eq!(
            ["s.a", "s.b", "s.c", "t.a"].map(|path| btf.offset(path)),
            [Some(0), Some(4), None, None]
        );
    }

    proptest! {
        #[test]
        fn damaged_data_never_panics(at in 0..sample().len(), byte: u8, keep in 0..200_usize) {
            let mut data = sample();
            data[at] = byte;
            data.truncate(keep);
            if let Some(btf) = Btf::parse(&data) {
                let _ = (btf.size("s"), btf.offset("s.b"), btf.offset("s.a.b"));
            }
        }
    }
}
