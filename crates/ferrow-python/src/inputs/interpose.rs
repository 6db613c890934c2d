//! Sends the calls that this process's libraries make to a function of libc through a hook.
//!
//! A library calls another through a slot that the dynamic linker fills from the other's symbol
//! table. So the slots that are filled already are overwritten, and the symbol is too, which covers
//! lazy binding, `dlsym` and every library that is loaded later. Calls within libc are not seen.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, io, slice};

use nix::libc::{self, Elf64_Phdr, Elf64_Sym, dl_phdr_info};
use nix::unistd::{SysconfVar, sysconf};

const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const DT_RELACOUNT: usize = 0x6fff_fff9;
const STT_FUNC: u8 = 2;

/// The relocations that put a symbol's address into a word: absolute, data and jump slots.
const ADDRESS_RELOCATIONS: [u32; 3] =
    if cfg!(target_arch = "aarch64") { [257, 1025, 1026] } else { [1, 6, 7] };

pub(super) struct Hook {
    pub(super) name: &'static CStr,
    pub(super) replacement: usize,
    /// Is given the function that was replaced, before the replacement can be called.
    pub(super) original: &'static AtomicUsize,
}

/// Installs `hooks` for good, in every library but this one. A name that libc lacks is skipped.
///
/// # Safety
/// Each replacement must be a function that can stand in for the one that it is named after.
pub(super) unsafe fn install(hooks: &[Hook]) -> io::Result<()> {
    if !cfg!(all(target_env = "gnu", any(target_arch = "x86_64", target_arch = "aarch64"))) {
        return Err(io::Error::other("it takes glibc, on x86-64 or ARM64"));
    }
    for hook in hooks {
        // SAFETY: the name ends in a nul.
        let original = unsafe { libc::dlsym(libc::RTLD_DEFAULT, hook.name.as_ptr()) };
        hook.original.store(original as usize, Ordering::Release);
    }
    let hooks: Vec<_> = hooks.iter().filter(|it| it.original() != 0).collect();
    // Symbols go first, so that a slot which is filled meanwhile gets the hook.
    for_each_library(&mut |library| hooks.iter().try_for_each(|hook| library.redefine(hook)))?;
    for_each_library(&mut |library| library.rebind(&hooks))
}

impl Hook {
    fn original(&self) -> usize {
        self.original.load(Ordering::Relaxed)
    }
}

/// A loaded ELF object. It is lent out only under the dynamic linker's lock, so it stays mapped.
struct Library<'a> {
    base: usize,
    segments: &'a [Elf64_Phdr],
    memory: &'a Memory,
}

type Visit<'a> = &'a mut dyn FnMut(&Library<'_>) -> io::Result<()>;

fn for_each_library(visit: Visit<'_>) -> io::Result<()> {
    type State<'a> = (Visit<'a>, Option<Memory>, io::Result<()>);

    unsafe extern "C" fn each(info: *mut dl_phdr_info, _: usize, state: *mut c_void) -> c_int {
        // SAFETY: the linker passes a valid description, and the `State` that it was given.
        let (info, (visit, memory, outcome)) = unsafe { (&*info, &mut *state.cast::<State<'_>>()) };
        // SAFETY: the description says where the program headers are, and how many.
        let segments = unsafe { slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        *outcome = memory.take().map_or_else(Memory::read, Ok).and_then(|read| {
            visit(&Library { base: info.dlpi_addr as usize, segments, memory: memory.insert(read) })
        });
        outcome.is_err().into()
    }

    let mut state: State<'_> = (visit, None, Ok(()));
    // SAFETY: `each` takes the pointer for a `State`, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut state).cast()) };
    state.2
}

impl Library<'_> {
    fn contains(&self, address: usize) -> bool {
        let offset = address.wrapping_sub(self.base) as u64;
        let mut loaded = self.segments.iter().filter(|it| it.p_type == libc::PT_LOAD);
        loaded.any(|it| (it.p_vaddr..it.p_vaddr + it.p_memsz).contains(&offset))
    }

    /// The value of an entry of the dynamic section.
    fn entry(&self, tag: usize) -> Option<usize> {
        let section = self.segments.iter().find(|it| it.p_type == libc::PT_DYNAMIC)?;
        let start = self.base.wrapping_add(section.p_vaddr as usize) as *const [usize; 2];
        // SAFETY: the section is loaded, and is an array of tags with their values.
        let entries = unsafe { slice::from_raw_parts(start, section.p_memsz as usize / 16) };
        entries.iter().take_while(|it| it[0] != 0).find(|it| it[0] == tag).map(|it| it[1])
    }

    /// Where a table is. The linker has made the entry an address, unless the section is read-only.
    fn table(&self, tag: usize) -> Option<usize> {
        let value = self.entry(tag)?;
        [value, self.base.wrapping_add(value)].into_iter().find(|&it| self.contains(it))
    }

    /// Points the symbol of `hook` at its replacement, if this library defines the original.
    fn redefine(&self, hook: &Hook) -> io::Result<()> {
        if !self.contains(hook.original()) {
            return Ok(());
        }
        let unreadable = || io::Error::other(format!("{:?} is not a plain function", hook.name));
        let tables = [DT_GNU_HASH, DT_SYMTAB, DT_STRTAB].map(|tag| self.table(tag));
        let [Some(hashes), Some(symbols), Some(names)] = tables else { return Err(unreadable()) };
        // SAFETY: it is called only for the words that the table's own header and links lead to.
        let word = |index: usize| unsafe { *(hashes as *const u32).add(index) } as usize;
        let (buckets, first_symbol, bucket_start) = (word(0), word(1), 4 + 2 * word(2));
        let hash = (hook.name.to_bytes().iter())
            .fold(5381u32, |hash, &byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
        let (mut index, mut outcome) =
            (word(bucket_start + hash as usize % buckets), Err(unreadable()));
        while index >= first_symbol.max(1) {
            let at = (symbols as *mut Elf64_Sym).wrapping_add(index);
            // SAFETY: the chain holds indices of symbols, whose names are in the string table.
            let (symbol, name) =
                unsafe { (*at, CStr::from_ptr((names + (*at).st_name as usize) as *const _)) };
            let is_original = self.base.wrapping_add(symbol.st_value as usize) == hook.original();
            if name == hook.name && is_original && symbol.st_info & 0xf == STT_FUNC {
                let value = at as usize + std::mem::offset_of!(Elf64_Sym, st_value);
                // SAFETY: the linker adds the base back, and gets a function that can stand in.
                unsafe { self.memory.write(value, hook.replacement.wrapping_sub(self.base)) }?;
                outcome = Ok(());
            }
            let is_last = word(bucket_start + buckets + index - first_symbol) & 1 == 1;
            index = if is_last { 0 } else { index + 1 };
        }
        outcome
    }

    /// Overwrites the slots that hold an original.
    fn rebind(&self, hooks: &[&Hook]) -> io::Result<()> {
        // What an original calls is part of it, and the cache's own traffic is no row's input.
        if self.contains(install as *const () as usize)
            || hooks.iter().any(|hook| self.contains(hook.original()))
        {
            return Ok(());
        }
        // Those that name no symbol come first, and are most of a large library's.
        let nameless = self.entry(DT_RELACOUNT).unwrap_or(0);
        for (table, size, skipped) in [(DT_RELA, DT_RELASZ, nameless), (DT_JMPREL, DT_PLTRELSZ, 0)]
        {
            let (Some(table), Some(size)) = (self.table(table), self.entry(size)) else { continue };
            // SAFETY: the dynamic section says that there are so many relocations there.
            let all = unsafe { slice::from_raw_parts(table as *const [usize; 3], size / 24) };
            for &[offset, info, _] in all.iter().skip(skipped) {
                let slot = self.base.wrapping_add(offset);
                if !ADDRESS_RELOCATIONS.contains(&(info as u32)) || !slot.is_multiple_of(8) {
                    continue;
                }
                // SAFETY: the slot is an aligned word of the library.
                let held = unsafe { (slot as *const usize).read_volatile() };
                if let Some(hook) = hooks.iter().find(|hook| hook.original() == held) {
                    // SAFETY: the replacement can stand in for what the slot held.
                    unsafe { self.memory.write(slot, hook.replacement) }?;
                }
            }
        }
        Ok(())
    }
}

/// The end and the protection of each mapping, in order.
struct Memory(Vec<(usize, c_int)>);

impl Memory {
    fn read() -> io::Result<Self> {
        let mapping = |line: &str| {
            let (end, rest) = line.split_once('-')?.1.split_once(' ')?;
            let rights = [libc::PROT_READ, libc::PROT_WRITE, libc::PROT_EXEC];
            let granted = rights.into_iter().zip(rest.chars()).filter(|(_, flag)| *flag != '-');
            Some((usize::from_str_radix(end, 16).ok()?, granted.map(|(right, _)| right).sum()))
        };
        let maps = fs::read("/proc/self/maps")?;
        Ok(Self(String::from_utf8_lossy(&maps).lines().filter_map(mapping).collect()))
    }

    /// Stores a word, also where the linker has made it read-only.
    ///
    /// # Safety
    /// `address` must be an aligned word of a library, which must go on working with `value`.
    unsafe fn write(&self, address: usize, value: usize) -> io::Result<()> {
        let mapping = self.0.get(self.0.partition_point(|&(end, _)| end <= address));
        let &(_, rights) = mapping.ok_or_else(|| io::Error::other("a library is not mapped"))?;
        let page_bytes = sysconf(SysconfVar::PAGE_SIZE)?.unwrap_or(4096) as usize;
        let page = (address & !(page_bytes - 1)) as *mut c_void;
        let protect = |wanted| {
            // SAFETY: the page is mapped, and never has fewer rights than it had.
            let is_done = rights & libc::PROT_WRITE != 0
                || unsafe { libc::mprotect(page, page_bytes, wanted) } == 0;
            if is_done { Ok(()) } else { Err(io::Error::last_os_error()) }
        };
        protect(rights | libc::PROT_WRITE)?;
        // SAFETY: the word is aligned and writable, and a thread that reads it sees either value.
        unsafe { AtomicUsize::from_ptr(address as *mut usize) }.store(value, Ordering::Release);
        protect(rights)
    }
}
