//! Takes out of the kernel programs' object what a load does not need.

use std::error::Error;
use std::fs;
use std::ops::Range;
use std::path::Path;

use object::build::elf::{Builder, SectionData};
use object::elf::SHT_STRTAB;

/// Where the header of `.BTF.ext` gives the length of the source lines.
const LINES_LENGTH: Range<usize> = 20..24;

/// Writes the object without DWARF, as `dataplane-with-lines.o`, and also without source lines, as
/// `dataplane-lean.o`. aya holds a copy of all the lines for each function, which would triple the agent's peak memory.
pub fn write_copies(folder: &Path) -> Result<(), Box<dyn Error>> {
    let whole = fs::read(folder.join("dataplane.o"))?;
    for (name, keeps_lines) in [("dataplane-with-lines.o", true), ("dataplane-lean.o", false)] {
        let mut object = Builder::read(&*whole)?;
        for section in &mut object.sections {
            let unused = [".debug_", ".rel.debug_", ".rel.BTF"];
            section.delete = unused.iter().any(|start| section.name.starts_with(start.as_bytes()));
            if let (b".BTF.ext", SectionData::Data(bytes), false) =
                (&*section.name, &mut section.data, keeps_lines)
            {
                bytes.to_mut()[LINES_LENGTH].fill(0);
            }
        }
        // LLVM keeps the sections' names among the symbols', and the builder wants them apart.
        let names = object.sections.add();
        (names.name, names.sh_type, names.data) =
            (".shstrtab".into(), SHT_STRTAB, SectionData::SectionString);
        let mut bytes = Vec::new();
        object.write(&mut bytes)?;
        fs::write(folder.join(name), bytes)?;
    }
    Ok(())
}
