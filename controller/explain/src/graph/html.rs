//! The picture as a web page, with a filter and a table of every path.

use std::fmt::{self, Display, Formatter};

use super::markup::escape;
use super::model::{Class, Detail, Graph};
use super::svg::Svg;

const HEAD: &str = r#"<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"/>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"/>
<title>Tidegate: traffic</title>
<style>
body{margin:0;font:14px Helvetica,Arial,sans-serif}
nav{position:sticky;top:0;left:0;display:flex;gap:20px;align-items:center;padding:10px 20px;background:#e4e7eb}
body:has(#fit:checked) svg{max-width:100%;height:auto}
body:has(#drops:checked) :is(.edge,tr).allowed,tr.unmatched{display:none}
g.unmatched{opacity:.15}
table{margin:20px;border-collapse:collapse}
tr.allowed{color:inherit}
td,th{padding:3px 20px 3px 0;text-align:left;border-bottom:1px solid #e4e7eb}
</style></head><body>
<nav><input id="filter" type="search" size="30" placeholder="Filter by name, address or port" aria-label="Filter"/>
<label><input id="drops" type="checkbox"/> Only denied and would-drop</label>
<label><input id="fit" type="checkbox" checked=""/> Fit to window</label>
<a href='#paths'>Table</a></nav>
"#;
const TAIL: &str = r#"</tbody></table>
<script>
document.getElementById("filter").oninput = ({ target }) => {
  for (const it of document.querySelectorAll(".node, .edge, tbody tr"))
    it.classList.toggle("unmatched", !it.textContent.toLowerCase().includes(target.value.toLowerCase()));
};
</script></body></html>
"#;

pub(super) struct Html<'a>(pub(super) &'a Graph<'a>);

impl Display for Html<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{HEAD}{}", Svg(self.0))?;
        let headings = ["Verdict", "Client", "Server", "Port", "Count"].join("</th><th>");
        writeln!(f, r#"<table id="paths"><thead><tr><th>{headings}</th></tr></thead><tbody>"#)?;
        for class in Class::ALL.into_iter().rev() {
            let edges = self.0.edges.iter().filter(|edge| edge.class == class);
            for (Detail { client, server, port }, count) in edges.flat_map(|edge| &edge.counts) {
                let cells =
                    [class.word(), &client.full_name(), &server.full_name(), port, &class.amount(*count)];
                let cells = cells.map(escape).join("</td> <td>");
                writeln!(f, r#"<tr class="{}"><td>{cells}</td></tr>"#, class.word())?;
            }
        }
        f.write_str(TAIL)
    }
}
