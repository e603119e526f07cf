"""C++ that is linked into each package, so that one from a new system loads on an older one.

Newer glibc and GCC bind a few calls to symbols that only their own libraries have. These are private
definitions of those symbols, in terms of ones that every Space's image has.
"""

FILE = "compatibility.cpp"
LINK_ARGUMENTS = f"{FILE} -Wl,--wrap=fmod,--wrap=fmodf -lm"
SOURCE = r"""
#define PRIVATE extern "C" __attribute__((visibility("hidden")))

// glibc 2.38 renames these, so that they also read a 0b prefix.
#define STRTO(type, name) \
    extern "C" type name(const char*, char**, int); \
    PRIVATE type __isoc23_##name(const char* text, char** end, int base) { return name(text, end, base); }
STRTO(long, strtol)
STRTO(long long, strtoll)
STRTO(unsigned long, strtoul)
STRTO(unsigned long long, strtoull)

// glibc 2.38 has a second version of these, which differs only in how it reports errors.
#if defined(__x86_64__)
#define FIRST(name) __asm__(".symver first_" #name ", " #name "@GLIBC_2.2.5");
#else
#define FIRST(name) __asm__(".symver first_" #name ", " #name "@GLIBC_2.17");
#endif
#define FMOD(type, name) \
    extern "C" type first_##name(type, type); \
    FIRST(name) \
    PRIVATE type __wrap_##name(type x, type y) { return first_##name(x, y); }
FMOD(double, fmod)
FMOD(float, fmodf)

// GCC 13 refers to this only to demand its own libstdc++. torch has set up the streams long before.
PRIVATE void _ZSt21ios_base_library_initv() {}

// GCC 14 calls this where an exception leaves a noexcept function.
namespace std { [[noreturn]] void terminate() noexcept; }
PRIVATE void call_terminate(void*) noexcept __asm__("__cxa_call_terminate");
void call_terminate(void*) noexcept { std::terminate(); }
"""
