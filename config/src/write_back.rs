//! Changes the text of a file to match a changed configuration, keeping comments and layout.
//!
//! The old and new configurations are compared as TOML values, so a key whose meaning is the same
//! keeps its spelling, and new tables need no code here.

use std::collections::HashMap;

use toml_edit::ser::{Error, ValueSerializer};
use toml_edit::{Array, ArrayOfTables, DocumentMut, InlineTable, Item, Table, TableLike, Value};

use crate::Config;

/// What tells one table of a list from the others: the first of these that it has.
const NAMING_KEYS: [&str; 5] = ["name", "path", "bdev", "allow", "match"];

/// `text` must read as `old`.
pub(crate) fn rewrite(text: &str, old: &Config, new: &Config) -> Result<String, Error> {
    let (header, body) = text.split_at(header_len(text));
    let mut document: DocumentMut = body.parse()?;
    merge_tables(document.as_table_mut(), &to_table(old)?, &to_table(new)?, Place::Root);
    let separator = if header.is_empty() || header.ends_with('\n') { "" } else { "\n" };
    let result = format!("{header}{separator}{document}");
    Ok(if text.contains("\r\n") {
        result.replace("\r\n", "\n").replace('\n', "\r\n")
    } else {
        result
    })
}

/// The opening comments belong to the file, not to a first table that may be removed.
fn header_len(text: &str) -> usize {
    let (mut len, mut to_last_gap) = (0, 0);
    for line in text.split_inclusive('\n') {
        len += line.len();
        match line.trim().chars().next() {
            None => to_last_gap = len,
            Some('#') => {}
            Some(_) => return to_last_gap,
        }
    }
    len
}

fn to_table(config: &Config) -> Result<InlineTable, Error> {
    match serde::Serialize::serialize(config, ValueSerializer::new())? {
        Value::InlineTable(table) => Ok(table),
        _ => unreachable!("a struct is a table"),
    }
}

/// What sort of table a key is in, which decides how a new value is laid out.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Root,
    Section,
    Inline,
}

fn merge_tables(text: &mut dyn TableLike, old: &InlineTable, new: &InlineTable, place: Place) {
    for (key, _) in old.iter().filter(|(key, _)| !new.contains_key(key)) {
        text.remove(key);
    }
    for (key, new) in new {
        match (text.get_mut(key), old.get(key)) {
            (_, Some(old)) if same(old, new) => {}
            (Some(item), Some(old)) => merge_items(item, old, new),
            // The file spells out a default.
            (Some(Item::Value(value)), None) => replace(value, new),
            (Some(Item::Table(table)), None) if new.is_inline_table() => {
                merge_tables(table, &InlineTable::new(), as_table(new), Place::Section);
            }
            _ => drop(text.insert(key, lay_out(new, place))),
        }
    }
    if place == Place::Inline {
        text.fmt();
    }
}

fn as_table(value: &Value) -> &InlineTable {
    value.as_inline_table().expect("the types make this a table")
}

fn merge_items(item: &mut Item, old: &Value, new: &Value) {
    match (item, old, new) {
        (Item::Value(value), old, new) => merge_values(value, old, new),
        (Item::Table(table), Value::InlineTable(old), Value::InlineTable(new)) => {
            merge_tables(table, old, new, Place::Section);
        }
        (Item::ArrayOfTables(tables), Value::Array(old), Value::Array(new)) => {
            let make = |new: &Value| section(as_table(new));
            let merge = |table: &mut Table, old: &Value, new: &Value| {
                merge_tables(table, as_table(old), as_table(new), Place::Section);
            };
            *tables = merge_lists(std::mem::take(tables), old, new, merge, make).collect();
        }
        (item, _, new) => *item = Item::Value(new.clone()),
    }
}

fn merge_values(value: &mut Value, old: &Value, new: &Value) {
    match (value, old, new) {
        (Value::InlineTable(table), Value::InlineTable(old), Value::InlineTable(new)) => {
            merge_tables(table, old, new, Place::Inline);
        }
        (Value::Array(list), Value::Array(old), Value::Array(new)) => {
            let is_one_line = !list.to_string().trim().contains('\n');
            let entries: Vec<_> = list.iter().cloned().collect();
            list.clear();
            merge_lists(entries, old, new, merge_values, Value::clone)
                .for_each(|it| list.push_formatted(it));
            if is_one_line {
                list.fmt();
            }
        }
        (value, _, new) => replace(value, new),
    }
}

/// Keeps the comment on the line.
fn replace(value: &mut Value, new: &Value) {
    let decor = value.decor().clone();
    *value = new.clone();
    *value.decor_mut() = decor;
}

/// The entries of `new`, each with the text of the entry of `old` that it continues.
fn merge_lists<T>(
    text: impl IntoIterator<Item = T>,
    old: &Array,
    new: &Array,
    merge: impl Fn(&mut T, &Value, &Value),
    make: impl Fn(&Value) -> T,
) -> impl Iterator<Item = T> {
    let mut known: HashMap<_, _> = old.iter().zip(text).map(|it| (name_of(it.0), it)).collect();
    new.iter().map(move |new| match known.remove(&name_of(new)) {
        Some((old, mut entry)) => {
            if !same(old, new) {
                merge(&mut entry, old, new);
            }
            entry
        }
        None => make(new),
    })
}

fn name_of(entry: &Value) -> String {
    let named =
        entry.as_inline_table().and_then(|it| NAMING_KEYS.iter().find_map(|key| it.get(key)));
    named.unwrap_or(entry).to_string()
}

fn same(one: &Value, other: &Value) -> bool {
    one.to_string() == other.to_string()
}

fn lay_out(value: &Value, place: Place) -> Item {
    match value {
        Value::InlineTable(table) if place == Place::Root => Item::Table(section(table)),
        Value::Array(list)
            if place != Place::Inline && list.get(0).is_some_and(Value::is_inline_table) =>
        {
            Item::ArrayOfTables(
                list.iter().map(|it| section(as_table(it))).collect::<ArrayOfTables>(),
            )
        }
        value => Item::Value(value.clone()),
    }
}

fn section(values: &InlineTable) -> Table {
    values.iter().map(|(key, value)| (key, lay_out(value, Place::Section))).collect()
}
