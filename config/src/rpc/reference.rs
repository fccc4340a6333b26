//! The schema and the reference page, both from the table of methods.

use std::fmt::Write;

use schemars::SchemaGenerator;
use serde_json::{Map, Value, json};

use super::METHODS;

/// `methods` has a JSON Schema of each method's parameters; they refer to `$defs`.
pub fn schema() -> Value {
    let mut generator = SchemaGenerator::default();
    let methods = METHODS.iter().map(|method| {
        let params = (method.schema)(&mut generator);
        (method.name.to_owned(), json!({ "description": method.about, "params": params }))
    });
    let methods: Map<_, _> = methods.collect();
    json!({ "methods": methods, "$defs": generator.take_definitions(true) })
}

/// As Markdown.
pub fn reference_page() -> String {
    let schema = schema();
    let mut page = String::from(
        "# RPC methods\n\n`millrace rpc --reference` writes this page from the definitions that the \
         daemon dispatches on. [Management](management.md) describes the socket and the errors, and \
         [Configuration](configuration.md) the tables and values. A method returns `true` unless it \
         says otherwise. A parameter of type `Off` is a feature of SPDK's that Millrace lacks, and \
         is accepted only as `false` or 0.\n",
    );
    let mut methods: Vec<_> = METHODS.iter().collect();
    methods.sort_by_key(|method| method.name);
    for method in methods {
        let params = &schema["methods"][method.name]["params"];
        let _ = writeln!(page, "\n## `{}`\n\n{}", method.name, method.about);
        let Some(properties) = params["properties"].as_object() else { continue };
        if params["description"].is_string() && !method.about.contains("keys of") {
            let _ = writeln!(page, "\n{}", description(params));
        }
        page += "\n| Parameter | Type | Meaning |\n|---|---|---|\n";
        let is_required = |name: &str| {
            params["required"].as_array().is_some_and(|all| all.contains(&json!(name)))
        };
        let mut properties: Vec<_> = properties.iter().collect();
        properties.sort_by_key(|(name, _)| (!is_required(name), *name));
        for (name, property) in properties {
            let mark = if is_required(name) { ", required" } else { "" };
            let kind = type_name(property, &schema["$defs"]);
            let _ = writeln!(page, "| `{name}` | {kind}{mark} | {} |", description(property));
        }
    }
    page
}

fn description(schema: &Value) -> String {
    schema["description"].as_str().unwrap_or_default().replace('\n', " ")
}

fn type_name(schema: &Value, definitions: &Value) -> String {
    if let Some(name) = schema["$ref"].as_str().and_then(|path| path.rsplit('/').next()) {
        let Some(words) = definitions[name]["enum"].as_array().filter(|_| name != "Off") else {
            return name.into();
        };
        let words: Vec<_> =
            words.iter().filter_map(Value::as_str).map(|it| format!("`{it}`")).collect();
        return words.join(" or ");
    }
    if let Some(unless_null) = schema["anyOf"].get(0) {
        return type_name(unless_null, definitions);
    }
    match schema["type"].get(0).unwrap_or(&schema["type"]).as_str() {
        Some("array") => format!("list of {}", type_name(&schema["items"], definitions)),
        other => other.unwrap_or("object").into(),
    }
}
