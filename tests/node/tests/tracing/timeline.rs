//! The timeline, in Chromium.

use std::{fs, path::Path, process::Command};

use mountwarden_test_node::{Outcome, json, mountwarden};
use mountwarden_test_rig::tools;

/// What a page holds once it has loaded.
pub(crate) fn dom(page: &Path) -> Option<String> {
    let (dir, mut browser) = (page.parent()?, Command::new(tools::find("chromium")?));
    let flags = "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-sync \
                 --disable-background-networking --disable-component-update --dump-dom \
                 --allow-file-access-from-files";
    browser
        .args(flags.split(' '))
        .arg(format!("--user-data-dir={}", dir.join("profile").display()));
    Some(Outcome::of(browser.arg(format!("file://{}", page.display())).env("HOME", dir)).stdout)
}

#[test]
fn five_thousand_events_can_be_zoomed_filtered_and_opened() {
    let dir = tempfile::tempdir().unwrap();
    let [trace, page, user] = ["trace", "page.html", "user.html"].map(|it| dir.path().join(it));
    let line = |seq: usize| {
        let (volume, time) = (
            seq / 4 % 10,
            format!("2026-01-01T00:{:02}:{:02}.{}Z", seq / 600, seq / 10 % 60, seq % 10),
        );
        let mut event = match seq % 4 {
            0 | 3 => {
                let [kind, effect] =
                    if seq.is_multiple_of(4) { ["mount", "added"] } else { ["umount", "removed"] };
                json!({"kind": kind, "errno": 0, "changes": [{"effect": effect, "id": volume, "target": "/v"}]})
            }
            step => {
                let state = if step == 1 { "raised" } else { "cleared" };
                json!({"kind": "finding", "state": state, "finding": {"kind": "dead-mount"}, "message": "</script><b>"})
            }
        };
        let names = json!({"seq": seq, "time": time, "target": "/v", "claim": format!("shop/data-{volume}"), "volume": {"handle": volume.to_string()}});
        event.as_object_mut().unwrap().extend(names.as_object().unwrap().clone());
        format!("{event}\n")
    };
    fs::write(&trace, String::from_iter((0..5000).map(line))).unwrap();
    let drawn = Outcome::of(mountwarden().arg("replay").arg(&trace).arg("--html").arg(&page));
    assert!(drawn.code == 0 && drawn.stdout.contains("5000 events"), "{drawn:?}");
    let unscripted = fs::read_to_string(&page).unwrap();
    let counts = ["<tr id=", "span mount", "span finding"].map(|it| unscripted.matches(it).count());
    assert_eq!(counts, [5000, 1250, 1250]);

    let script = include_str!("timeline.js");
    fs::write(
        &user,
        format!(r#"<iframe src="page.html" width="1400"></iframe><script>{script}</script>"#),
    )
    .unwrap();
    let Some(seen) = dom(&user) else { return };
    let expected = "5000 of 5000 events; a quarter: true; 250 of 5000 events; 1 lane; &lt;/script&gt;&lt;b&gt;";
    assert!(seen.contains(&format!("<body>{expected}")), "{seen}");
}
