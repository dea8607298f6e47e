//! Commands and flags, as the help of the binary and of the kubectl plugin lists them.

use std::os::unix::process::CommandExt;

use mountwarden_test_node::{Outcome, mountwarden};

use crate::support::{Names, assert_kept};

/// Adds the flags and arguments of a command, and then those of each command below it.
fn add_command(names: &mut Names, words: &[&str]) {
    let help = Outcome::of(mountwarden().arg0(words[0]).args(&words[1..]).arg("-h"));
    assert_eq!(help.code, 0, "{help:?}");
    let command = words.join(" ");
    names.insert(command.clone());
    for section in help.stdout.split("\n\n") {
        let Some((heading, body)) = section.split_once(":\n") else { continue };
        for (index, entry) in entries(body).iter().enumerate() {
            let (usage, about) = entry.split_once("  ").unwrap_or((entry, ""));
            match heading {
                "Commands" if usage == "help" => {}
                "Commands" => add_command(names, &[words, &[usage]].concat()),
                "Arguments" => add_facts(names, format!("{command} argument {}", index + 1), about),
                _ => {
                    let (flags, value) =
                        usage.split_once(" <").map_or((usage, ""), |(flags, _)| (flags, " VALUE"));
                    for flag in flags.split(", ") {
                        add_facts(names, format!("{command} {flag}{value}"), about);
                    }
                }
            }
        }
    }
}

/// The entries of a section. The help puts an entry's text on lines of its own if it is long.
fn entries(body: &str) -> Vec<String> {
    let mut entries = Vec::<String>::new();
    for line in body.lines() {
        match entries.last_mut() {
            Some(entry) if line.starts_with("        ") => *entry += line,
            _ => entries.push(line.trim_start().into()),
        }
    }
    entries
}

fn add_facts(names: &mut Names, subject: String, about: &str) {
    let facts = about.split('[').filter_map(|rest| rest.split_once(']')?.0.split_once(": "));
    for (label, text) in facts {
        let facts = match label {
            "env" => vec![format!("reads {}", text.trim_end_matches('='))],
            // A default in prose is a description, whose wording may change.
            "default" if !text.contains([' ', '\'']) => vec![format!("defaults to {text}")],
            "possible values" => text.split(", ").map(|value| format!("takes {value}")).collect(),
            _ => Vec::new(),
        };
        names.extend(facts.iter().map(|fact| format!("{subject} {fact}")));
    }
    names.insert(subject);
}

#[test]
fn every_command_and_flag_remains_with_its_variable_default_and_values() {
    let mut names = Names::new();
    for program in ["mountwarden", "kubectl-mountwarden"] {
        add_command(&mut names, &[program]);
    }
    assert_kept("flags.txt", &names);
}
