//! Tests how a log's events are shown to an operator, and the files that are written for
//! tpm2-tools.

use nodeproof_tpm::{Challenge, EventLog, tools};

use crate::firmware::*;

#[test]
fn an_event_is_shown_by_its_type_and_whatever_text_it_has() {
    let key = rcgen::KeyPair::generate().unwrap();
    let certificate = rcgen::CertificateParams::default().self_signed(&key).unwrap();
    let owned = [&[7; 16], &certificate.der()[..]].concat();
    let cases = [
        (Event::of(0, 8, utf16("v1\0")), "EV_S_CRTM_VERSION", Some("v1")),
        (Event::of(0, 0x8000_0010, "HCRTM"), "EV_EFI_HCRTM_EVENT", Some("HCRTM")),
        (Event::of(0, SEPARATOR, [0; 4]), "EV_SEPARATOR", None),
        (Event::of(0, 0x99, "\x1b[2J"), "0x00000099", None),
        (Event::application("\\a", ""), "EV_EFI_BOOT_SERVICES_APPLICATION", Some("\\a")),
        (
            Event::variable(VARIABLE_CONFIG, GLOBAL, "PK", b""),
            "EV_EFI_VARIABLE_DRIVER_CONFIG",
            Some("PK"),
        ),
        (
            Event::variable(VARIABLE_AUTHORITY, IMAGE_SECURITY, "db", &owned),
            "EV_EFI_VARIABLE_AUTHORITY",
            Some("db: CN=rcgen self signed cert"),
        ),
    ];
    for (event, name, text) in cases {
        let bytes = Firmware { events: vec![event] }.log();
        let log = EventLog::parse(&bytes).unwrap();
        let shown = log.events.last().unwrap();
        assert_eq!((&*shown.type_name(), shown.text().as_deref()), (name, text));
    }
}

#[test]
fn files_have_the_sizes_that_the_tools_put_in_them() {
    let file = tools::credential_file(&Challenge { credential: vec![7], seed: vec![8, 9] });
    assert_eq!(hex::encode(file), "badcc0de0000000100010700020809");
    assert_eq!(tools::public_area(&[0, 1, 7]), [7]);
    assert_eq!(tools::public_area(&[0, 2, 7]), [0, 2, 7]);
}
