//! Sends the calls that this process's libraries make to a function of libc through a hook.
//!
//! A library calls another through a slot that the dynamic linker fills from the other's symbol
//! table. So the slots that are filled already are overwritten, and the symbol is too, which covers
//! lazy binding, `dlsym` and every library that is loaded later. Calls within libc are not seen.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, io, slice};

use nix::libc::{self, Elf64_Phdr, Elf64_Sym, dl_phdr_info};
use nix::unistd::{SysconfVar, sysconf};
use procfs_core::FromBufRead;
use procfs_core::process::{MMPermissions, MemoryMap, MemoryMaps};

const DT_PLTRELSZ: usize = 2;
const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const DT_RELACOUNT: usize = 0x6fff_fff9;
const STT_FUNC: u8 = 2;
const SHN_UNDEF: u16 = 0;

/// The relocations that put a symbol's address into a word: absolute, data and jump slots.
const ADDRESS_RELOCATIONS: [u32; 3] =
    if cfg!(target_arch = "aarch64") { [257, 1025, 1026] } else { [1, 6, 7] };

pub(super) struct Hook {
    pub(super) name: &'static CStr,
    /// One for each version of the function. A wheel that was built for an older glibc calls an
    /// older `glob`, which differs from today's.
    pub(super) replacements: Vec<Replacement>,
}

pub(super) struct Replacement {
    pub(super) function: usize,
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
    // SAFETY: the name ends in a nul.
    let is_global =
        |name: &CStr| !unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }.is_null();
    let mut wanted: Vec<_> = hooks.iter().map(|hook| (hook, is_global(hook.name))).collect();
    // Symbols go first, so that a slot which is filled meanwhile gets the hook. As for the linker,
    // the first library that defines a name counts, which may be one from `LD_PRELOAD`.
    for_each_library(&mut |library| {
        wanted.iter().try_for_each(|(hook, _)| library.redefine(hook))?;
        // `dlsym` misses what libc keeps only for old programs. Past libc, what it misses is some
        // plug-in's namesake.
        let is_libc = library.path.to_bytes().ends_with(b"/libc.so.6");
        wanted.retain(|&(hook, is_global)| {
            hook.replacements[0].original() == 0 && (is_global || !is_libc)
        });
        Ok(())
    })?;
    // This waits for a `dlopen` on another thread, which may have read a symbol too early.
    is_global(c"open");
    let all = hooks.iter().flat_map(|hook| &hook.replacements);
    let placed: Vec<_> = all.filter(|it| it.original() != 0).collect();
    for_each_library(&mut |library| library.rebind(&placed))
}

impl Replacement {
    fn original(&self) -> usize {
        self.original.load(Ordering::Relaxed)
    }
}

/// A loaded ELF object. It is lent out only under the dynamic linker's lock, so it stays mapped.
struct Library<'a> {
    path: &'a CStr,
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
        // SAFETY: glibc gives each library a path, and the program an empty one.
        let path = unsafe { CStr::from_ptr(info.dlpi_name) };
        let base = info.dlpi_addr as usize;
        *outcome = memory
            .take()
            .map_or_else(Memory::read, Ok)
            .and_then(|read| visit(&Library { path, base, segments, memory: memory.insert(read) }));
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

    /// The indices of the symbols that may be called `name`.
    fn candidates(&self, name: &CStr) -> Range<usize> {
        // SAFETY: it is called only for the words that a table's own header and links lead to.
        let read = |table: usize, index| unsafe { *(table as *const u32).add(index) } as usize;
        let Some(hashes) = self.table(DT_GNU_HASH) else {
            return 0..self.table(DT_HASH).map_or(0, |hashes| read(hashes, 1));
        };
        let word = |index| read(hashes, index);
        let (buckets, first_symbol, bucket_start) = (word(0), word(1), 4 + 2 * word(2));
        let hash = (name.to_bytes().iter())
            .fold(5381u32, |hash, &byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
        let start = (hash as usize).checked_rem(buckets).map_or(0, |it| word(bucket_start + it));
        if start < first_symbol.max(1) {
            return 0..0;
        }
        let is_last = |index: &usize| word(bucket_start + buckets + index - first_symbol) & 1 == 1;
        start..(start..usize::MAX).find(is_last).map_or(start, |last| last + 1)
    }

    /// Points each version of `hook` that this library defines at a replacement.
    fn redefine(&self, hook: &Hook) -> io::Result<()> {
        let (Some(symbols), Some(names)) = (self.table(DT_SYMTAB), self.table(DT_STRTAB)) else {
            return Ok(());
        };
        for index in self.candidates(hook.name) {
            let at = (symbols as *mut Elf64_Sym).wrapping_add(index);
            // SAFETY: it is the index of a symbol, whose name is in the string table.
            let (symbol, name) =
                unsafe { (*at, CStr::from_ptr((names + (*at).st_name as usize) as *const _)) };
            // A program at a fixed address gives even some functions that it imports a value.
            if name != hook.name || symbol.st_shndx == SHN_UNDEF {
                continue;
            }
            let original = self.base.wrapping_add(symbol.st_value as usize);
            let replacement = (hook.replacements.iter())
                .find(|it| [0, original].contains(&it.original()))
                .filter(|_| symbol.st_info & 0xf == STT_FUNC)
                .ok_or_else(|| io::Error::other(format!("{name:?} is not a plain function")))?;
            replacement.original.store(original, Ordering::Release);
            let value = at as usize + std::mem::offset_of!(Elf64_Sym, st_value);
            // SAFETY: the linker adds the base back, and gets a function that can stand in.
            unsafe { self.memory.write(value, replacement.function.wrapping_sub(self.base)) }?;
        }
        Ok(())
    }

    /// Overwrites the slots that hold an original.
    fn rebind(&self, replacements: &[&Replacement]) -> io::Result<()> {
        // What an original calls is part of it, and the cache's own traffic is no row's input.
        if self.contains(install as *const () as usize)
            || replacements.iter().any(|it| self.contains(it.original()))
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
                if let Some(replacement) = replacements.iter().find(|it| it.original() == held) {
                    // SAFETY: the replacement can stand in for what the slot held.
                    unsafe { self.memory.write(slot, replacement.function) }?;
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
        let mapping = |map: MemoryMap| {
            let right = |permission, right| if map.perms.contains(permission) { right } else { 0 };
            let rights = right(MMPermissions::READ, libc::PROT_READ)
                | right(MMPermissions::WRITE, libc::PROT_WRITE)
                | right(MMPermissions::EXECUTE, libc::PROT_EXEC);
            (map.address.1 as usize, rights)
        };
        // The parser takes only UTF-8, which the paths of mapped files need not be.
        let text = String::from_utf8_lossy(&fs::read("/proc/self/maps")?).into_owned();
        let maps = MemoryMaps::from_buf_read(text.as_bytes()).map_err(io::Error::other)?;
        Ok(Self(maps.into_iter().map(mapping).collect()))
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
            let is_done = rights & libc::PROT_WRITE != 0
                // SAFETY: the page is mapped, and never has fewer rights than it had.
                || unsafe { libc::mprotect(page, page_bytes, wanted) } == 0;
            if is_done { Ok(()) } else { Err(io::Error::last_os_error()) }
        };
        protect(rights | libc::PROT_WRITE)?;
        // SAFETY: the word is aligned and writable, and a thread that reads it sees either value.
        unsafe { AtomicUsize::from_ptr(address as *mut usize) }.store(value, Ordering::Release);
        protect(rights)
    }
}
