//! Reads files of certificates and keys. Common parsers skip a block whose BEGIN or END line is
//! damaged, and a CA that is lost that way shows up only later, as an outage. Here every block is
//! either read or reported as an error.

const BEGIN: &str = "-----BEGIN ";
/// Every certificate in DER starts with a SEQUENCE tag and the marker of a two-byte length.
const DER_START: [u8; 2] = [0x30, 0x82];

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("expected certificates in PEM")]
    NoCertificate,
    #[error("line {line}: {problem}")]
    Block { line: usize, problem: &'static str },
}

pub struct Block {
    pub label: String,
    pub der: Vec<u8>,
    line: usize,
}

/// Returns every certificate in a PEM or DER file, and skips any keys in it.
pub fn certificates(file: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
    if file.starts_with(&DER_START) {
        return split_der(file).ok_or(Error::NoCertificate);
    }
    let mut all = Vec::new();
    for Block { label, der, line } in blocks(file)? {
        let error = |problem| Error::Block { line, problem };
        match label.as_str() {
            // A block holds several certificates if the END and BEGIN lines between them were lost.
            "CERTIFICATE" | "X509 CERTIFICATE" => {
                all.extend(split_der(&der).unwrap_or_else(|| vec![der]))
            }
            "TRUSTED CERTIFICATE" => {
                return Err(error("convert this with `openssl x509 -in FILE`"));
            }
            "PKCS7" | "CMS" => {
                return Err(error("convert this with `openssl pkcs7 -print_certs -in FILE`"));
            }
            _ => {}
        }
    }
    if all.is_empty() { Err(Error::NoCertificate) } else { Ok(all) }
}

pub fn blocks(file: &[u8]) -> Result<Vec<Block>, Error> {
    let text = String::from_utf8_lossy(file);
    let (mut blocks, mut line) = (Vec::new(), 1);
    for (index, piece) in text.split(BEGIN).enumerate() {
        // A piece should contain only its own END line. Any other marker belongs to a damaged
        // block.
        let marks =
            piece.matches("BEGIN CERTIFICATE").count() + piece.matches("END CERTIFICATE").count();
        let block = (index > 0).then(|| pem::parse(format!("{BEGIN}{piece}")));
        let own =
            block.iter().flatten().filter(|block| block.tag().starts_with("CERTIFICATE")).count();
        match block {
            Some(Err(_)) => {
                return Err(Error::Block {
                    line,
                    problem: "the block that begins here is cut or damaged",
                });
            }
            _ if marks > own => {
                let problem =
                    "a certificate after this line has no intact -----BEGIN CERTIFICATE----- line";
                return Err(Error::Block { line, problem });
            }
            Some(Ok(block)) => {
                blocks.push(Block { label: block.tag().into(), der: block.into_contents(), line })
            }
            None => {}
        }
        line += piece.matches('\n').count();
    }
    Ok(blocks)
}

/// Splits concatenated DER certificates. Returns `None` if one is truncated or other bytes follow.
fn split_der(mut rest: &[u8]) -> Option<Vec<Vec<u8>>> {
    let mut all = Vec::new();
    while !rest.is_empty() {
        let length = u16::from_be_bytes(*rest.strip_prefix(&DER_START)?.first_chunk()?);
        let (one, after) = rest.split_at_checked(4 + usize::from(length))?;
        all.push(one.to_vec());
        rest = after;
    }
    Some(all)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn der(n: u8) -> Vec<u8> {
        [&DER_START[..], &[1, 1], &[n; 257]].concat()
    }

    fn block(label: &str, n: u8) -> String {
        pem::encode(&pem::Pem::new(label, der(n))).replace('\r', "")
    }

    #[test]
    fn files_as_people_join_and_paste_them_are_read_whole() {
        let (a, b) = (block("CERTIFICATE", 1), block("CERTIFICATE", 2));
        for file in [
            format!("{}{b}", a.trim_end()).into_bytes(),
            format!("\u{feff}{a}\u{feff}{b}").into(),
            format!("subject=A\n{a}{}Bag Attributes\n{b}", block("PRIVATE KEY", 3)).into(),
            format!("{a}{b}").replace('\n', " \r\n    ").into(),
            format!("{a}{}", block("X509 CERTIFICATE", 2)).into(),
            [der(1), der(2)].concat(),
        ] {
            assert_eq!(
                certificates(&file),
                Ok(vec![der(1), der(2)]),
                "{}",
                String::from_utf8_lossy(&file)
            );
        }
    }

    #[test]
    fn a_block_that_cannot_be_used_is_named_by_its_line() {
        let first = block("CERTIFICATE", 1);
        for (second, words) in [
            (block("PKCS7", 2), "line 9: convert this with `openssl pkcs7"),
            (block("TRUSTED CERTIFICATE", 2), "line 9: convert this"),
            (block("CERTIFICATE", 2)[..100].into(), "line 9: the block that begins here is cut"),
            (
                block("CERTIFICATE", 2).replace("-----B", "\u{2014}B"),
                "line 1: a certificate after this line",
            ),
        ] {
            let message =
                certificates(format!("{first}{second}").as_bytes()).unwrap_err().to_string();
            assert!(message.starts_with(words), "{message}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_slip_loses_a_certificate_without_a_word(at: prop::sample::Index, cut in 0..20_usize, with in "[-\n A#]{0,2}") {
            let mut file = [1, 2, 3].map(|n| block("CERTIFICATE", n)).concat();
            let at = at.index(file.len());
            file.replace_range(at..(at + cut).min(file.len()), &with);
            prop_assert!(certificates(file.as_bytes()).map_or(true, |all| all.len() == 3), "{}", file);
        }
    }
}
