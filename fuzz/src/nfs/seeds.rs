//! A call for each procedure and operation, and each framing.

use millrace_lab::nfs::Xdr;

use super::client::{CREDENTIALS, header};
use super::kind;

/// Numbers are words, `@x` stands for a handle or an ID, and other text is a string.
fn xdr(text: &str) -> Vec<u8> {
    let add = |out: Xdr, item: &str| match (item.parse(), item.strip_prefix('@')) {
        (Ok(word), _) => out.words(&[word]),
        (_, Some(name)) => out.raw(b"@@@").raw(name.as_bytes()),
        _ => out.opaque(item),
    };
    text.split(' ').fold(Xdr::new(), add).0
}

pub fn seeds() -> Vec<Vec<u8>> {
    let zeroes = ["0"; 14].join(" ");
    let mut texts = Vec::new();
    for procedure in 1..=21 {
        let shapes = ["@f", "@r file", "@r new", "@l", "@r 0 0 0 0 4096 4096"];
        texts.extend(shapes.map(|args| (kind::V3, format!("{procedure} {args} {zeroes}"))));
    }
    let v3 = [
        "7 @f 0 9 5 1 hello",
        "14 @r link @d moved",
        "15 @f @d again",
        "10 @r soft 0 0 0 0 0 0 ../x",
        "11 @r fifo 7 0 0 0 0 0 0",
        "2 @f 1 420 0 0 1 0 99 2 5 5 1 0",
    ];
    texts.extend(v3.map(|args| (kind::V3, args.into())));
    for number in 3..=75 {
        let shapes =
            [format!("1 {number}"), format!("1 {number} @o"), format!("2 22 @r {number} dir")];
        texts.extend(shapes.map(|start| (kind::V4, format!("{start} {zeroes}"))));
    }
    let v4 = [
        "1 9 3 4294967295 4294967295 4294967295",
        "1 34 @o 2 16 4259842 32 0 5 420 1 0 9 9 0",
        "3 22 @r 18 0 3 0 @c other 1 0 2 0 2 4 420 0 made 4 0 1 0 0 0",
        "2 12 2 0 0 0 0 9 1 0 @o 0 @c locker 14 2 0 1 0 0 0 0 2 0 3",
        "1 13 1 0 0 0 9 @c tester",
        "2 38 @o 0 3 0 hello 25 @o 0 0 4096",
        "2 22 @r 26 0 0 0 0 999 4096 2 4294967295 255",
        "2 22 @r 6 5 target soft 0 0",
        "4 22 @r 32 22 @d 29 link moved",
        "3 32 22 @d 11 again",
        "2 32 60 @o @o 0 0 0 5000 0 99 1 1 0",
        "4 73 0 key value 72 key 74 0 0 999 75 key",
        "1 55 1 @o",
        "3 24 15 tmp 16",
    ];
    texts.extend(v4.map(|operations| (kind::V4, operations.into())));
    let others = [
        "100003 4 1 0 1 1 42 0 1 second 0 0 1 domain name 0 0 0",
        "100003 4 1 0 1 1 43 @c 2 0 0 999 999 99 9 9 0 0 999 999 99 9 9 0 0 1 1 0 host 0 0 0",
        "100003 4 1 0 1 1 41 @s 1 0",
        "100003 4 1 0 1 1 57 @c",
        "100005 3 1 @p",
        "100005 3 5",
        "100021 4 2 cookie 0 1 host @f owner 1 0 0 0 9 0 0",
        "100000 2 3 100003 3 6 0",
        "100000 4 3 100003 3 tcp a b",
    ];
    texts.extend(others.map(|call| (kind::CALL, call.into())));
    let mut seeds: Vec<_> =
        texts.iter().map(|(kind, text)| [vec![*kind], xdr(text)].concat()).collect();

    let call =
        |procedure, args| header(9, &[100_003, 3, procedure]).words(&CREDENTIALS).raw(&xdr(args)).0;
    // A handle's length is not known here, so these calls have made-up ones.
    let write = call(7, "0123456789abcdefX 0 0 8 0 12345678Z");
    let mark = |last: u32, bytes: &[u8]| {
        Xdr::new()
            .words(&[last << 31 | u32::try_from(bytes.len()).expect("a short call")])
            .raw(bytes)
            .0
    };
    seeds.push(
        [vec![kind::STREAM], mark(1, &write), mark(0, &write[..8]), mark(1, &write[8..])].concat(),
    );
    let messages = [
        ("9 1 1 0 0 0 0", call(1, "@f")),
        ("9 1 1 0 0 1 2 @k 4096 @a @k 4096 @a 0 0", call(6, "@f 0 0 8000")),
        ("9 1 1 0 0 0 1 1 @k 9000 @a", call(17, "@r 0 0 0 0 4096 8000")),
        ("9 1 1 1 1 0 @k 200 @a 0 0 0", Vec::new()),
    ];
    seeds.extend(messages.map(|(lists, call)| [vec![kind::MESSAGE], xdr(lists), call].concat()));
    for position in (100..=148).step_by(4) {
        let lists = xdr(&format!("9 1 1 0 1 {position} @k 999 @a 0 0 0"));
        seeds.push([vec![kind::MESSAGE], lists, call(7, "@f 0 0 999 0 999")].concat());
    }
    seeds
}
