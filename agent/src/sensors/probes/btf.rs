//! Looks up field offsets, enumerators and function arities in the kernel's BTF.
//!
//! aya keeps its own parse private. This one indexes the bytes in place and copies nothing.

use anyhow::{Context, Result, bail, ensure};
use foldhash::HashMap;

const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const TYPEDEF: u32 = 8;
const RESTRICT: u32 = 11;
const FUNC: u32 = 12;
const TYPE_TAG: u32 = 18;
/// Deeper than any real nesting, so that a cycle in bad data ends.
const MAX_DEPTH: usize = 16;

pub struct Btf<'a> {
    /// The kernel's own BTF, if this is a module's. Its types and strings come first.
    base: Option<&'a Btf<'a>>,
    strings: &'a [u8],
    /// Indexed by type id, less one.
    types: Vec<Type<'a>>,
    named: HashMap<(u32, &'a [u8]), u32>,
}

struct Type<'a> {
    kind: u32,
    /// Members or parameters.
    count: usize,
    has_bitfields: bool,
    /// The id of another type, or for a struct its size.
    refers_to: u32,
    body: &'a [u8],
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(4 * index..)?.first_chunk()?))
}

impl<'a> Btf<'a> {
    pub fn parse(data: &'a [u8]) -> Result<Self> {
        Self::parse_on(None, data)
    }

    /// Only what the module adds can be found by name.
    pub fn of_module(&'a self, data: &'a [u8]) -> Result<Self> {
        Self::parse_on(Some(self), data)
    }

    fn parse_on(base: Option<&'a Self>, data: &'a [u8]) -> Result<Self> {
        ensure!(data.starts_with(&0xeb9f_u16.to_ne_bytes()), "not BTF");
        let section = |index| {
            data.get(word(data, 1)? as usize..)?
                .get(word(data, index)? as usize..)?
                .get(..word(data, index + 1)? as usize)
        };
        let (mut rest, strings) = section(2).zip(section(4)).context("truncated BTF")?;
        let mut btf = Self { base, strings, types: Vec::new(), named: HashMap::default() };
        let earlier_types = base.map_or(0, |base| base.types.len());
        while let (Some(name), Some(info), Some(refers_to)) = (word(rest, 0), word(rest, 1), word(rest, 2)) {
            let (kind, count) = (info >> 24 & 0x1f, (info & 0xffff) as usize);
            let len = match kind {
                2 | 7..=12 | 16 | 18 => 0,
                1 | 14 | 17 => 4,
                3 => 12,
                6 | 13 => 8 * count,
                4 | 5 | 15 | 19 => 12 * count,
                _ => bail!("BTF has a type of unknown kind {kind}"),
            };
            let body;
            (body, rest) = rest[12..].split_at_checked(len).context("truncated BTF")?;
            btf.types.push(Type { kind, count, has_bitfields: info >> 31 == 1, refers_to, body });
            if matches!(kind, STRUCT | ENUM | FUNC) && name != 0 {
                btf.named.entry((kind, btf.string(name))).or_insert((earlier_types + btf.types.len()) as u32);
            }
        }
        Ok(btf)
    }

    /// The byte offset of a field. `path` may go through embedded structs: `cqe.res`.
    pub fn offset(&self, structure: &str, path: &str) -> Result<u32> {
        let start = self.named.get(&(STRUCT, structure.as_bytes()));
        let field = start.and_then(|&start| {
            path.split('.').try_fold((0_u32, start), |(offset, id), name| {
                let (inner, id) = self.member(id, name.as_bytes(), MAX_DEPTH)?;
                Some((offset.checked_add(inner)?, id))
            })
        });
        Ok(field.with_context(|| format!("this kernel has no field {structure}.{path}"))?.0)
    }

    pub fn size(&self, structure: &str) -> Result<u32> {
        let found = self.named.get(&(STRUCT, structure.as_bytes())).and_then(|&id| self.get(id));
        Ok(found.with_context(|| format!("this kernel has no struct {structure}"))?.refers_to)
    }

    pub fn enumerator(&self, enumeration: &str, name: &str) -> Result<u32> {
        let found = self.named.get(&(ENUM, enumeration.as_bytes())).and_then(|&id| self.get(id));
        let is_it = |item: &&[u8]| word(item, 0).is_some_and(|own| self.string(own) == name.as_bytes());
        let value = found.and_then(|found| word(found.body.chunks(8).find(is_it)?, 1));
        value.with_context(|| format!("this kernel has no {name}"))
    }

    pub fn function_id(&self, function: &str) -> Option<u32> {
        self.named.get(&(FUNC, function.as_bytes())).copied()
    }

    pub fn arity(&self, function: &str) -> Option<usize> {
        Some(self.get(self.get(self.function_id(function)?)?.refers_to)?.count)
    }

    fn member(&self, id: u32, name: &[u8], depth: usize) -> Option<(u32, u32)> {
        let (container, depth) = (self.get(id)?, depth.checked_sub(1)?);
        match container.kind {
            TYPEDEF..=RESTRICT | TYPE_TAG => self.member(container.refers_to, name, depth),
            STRUCT | UNION => container.body.chunks(12).find_map(|member| {
                let (member_type, bits) = (word(member, 1)?, word(member, 2)?);
                let offset = if container.has_bitfields { bits & 0xff_ffff } else { bits } / 8;
                match self.string(word(member, 0)?) {
                    [] => self.member(member_type, name, depth).map(|(inner, id)| (offset.saturating_add(inner), id)),
                    found => (found == name).then_some((offset, member_type)),
                }
            }),
            _ => None,
        }
    }

    fn get(&self, id: u32) -> Option<&Type<'a>> {
        let (index, earlier) = ((id as usize).checked_sub(1)?, self.base.map_or(&[][..], |base| &base.types));
        earlier.get(index).or_else(|| self.types.get(index - earlier.len()))
    }

    fn string(&self, offset: u32) -> &'a [u8] {
        let (offset, earlier) = (offset as usize, self.base.map_or(&[][..], |base| base.strings));
        let tail = offset.checked_sub(earlier.len()).map_or(earlier.get(offset..), |own| self.strings.get(own..));
        let tail = tail.unwrap_or_default();
        tail.split(|&byte| byte == 0).next().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// `struct outer { int a; union { struct { int a; int b; } inner; }; }`, `int f(int, int)`
    /// and `enum f { a = 3, b = 4 }`.
    fn sample() -> Vec<u8> {
        let strings = b"\0outer\0a\0b\0inner\0f\0";
        let (outer, a, b, inner, f) = (1, 7, 9, 11, 17);
        let types: &[&[u32]] = &[
            &[0, 1 << 24, 4, 32],
            &[0, STRUCT << 24 | 2, 8, a, 1, 0, b, 1, 32],
            &[0, UNION << 24 | 1, 8, inner, 2, 0],
            &[outer, STRUCT << 24 | 2, 16, a, 1, 0, 0, 3, 64],
            &[0, 13 << 24 | 2, 1, 0, 1, 0, 1],
            &[f, FUNC << 24, 5],
            &[f, ENUM << 24 | 2, 4, a, 3, b, 4],
        ];
        encoded(types, strings)
    }

    fn encoded(types: &[&[u32]], strings: &[u8]) -> Vec<u8> {
        let len = 4 * types.concat().len() as u32;
        let words = [&[24, 0, len, len, strings.len() as u32], &types.concat()[..]].concat();
        let body = words.into_iter().flat_map(u32::to_ne_bytes);
        0xeb9f_u16.to_ne_bytes().into_iter().chain([1, 0]).chain(body).chain(strings.iter().copied()).collect()
    }

    #[test]
    fn finds_fields_through_anonymous_members() {
        let data = sample();
        let btf = Btf::parse(&data).unwrap();
        assert_eq!(btf.offset("outer", "inner.b").unwrap(), 12);
        assert_eq!(btf.offset("outer", "b").unwrap_err().to_string(), "this kernel has no field outer.b");
        assert_eq!((btf.arity("f"), btf.arity("outer")), (Some(2), None));
        assert_eq!(["b", "inner"].map(|name| btf.enumerator("f", name).ok()), [Some(4), None]);
    }

    #[test]
    fn a_modules_function_can_have_the_kernels_signature() {
        let (kernel, module) = (sample(), encoded(&[&[19, FUNC << 24, 5]], b"read\0"));
        let kernel = Btf::parse(&kernel).unwrap();
        let module = kernel.of_module(&module).unwrap();
        assert_eq!((module.function_id("read"), module.arity("read"), module.arity("f")), (Some(8), Some(2), None));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn damaged_data_never_gives_a_field_that_it_does_not_name(index in 0..sample().len(), byte: u8) {
            let mut data = sample();
            data[index] = byte;
            if let Ok(btf) = Btf::parse(&data) {
                prop_assert!(btf.offset("outer", "inner.missing").is_err());
            }
        }
    }
}
