mod following;
mod reading;

use tidegate_core::model::Event;

fn service(name: &str, port: u32) -> String {
    format!(
        "apiVersion: v1\nkind: Service\nmetadata:\n  name: {name}\nspec:\n  clusterIP: 10.96.0.1\n  ports:\n  - port: {port}\n"
    )
}

/// `name:port` for a Service and `-name` for its removal.
fn summary(events: &[Event]) -> String {
    let word = |event: &Event| match event {
        Event::Service(name, Some(service)) => format!("{}:{}", name.name, service.ports[0].port),
        Event::Service(name, None) => format!("-{}", name.name),
        other => format!("{other:?}"),
    };
    events.iter().map(word).collect::<Vec<_>>().join(" ")
}
