// Finds the kernels that let the next launch on their stream start before they end.
//
// A graph would end that overlap. Neither a cubin's attributes nor the driver tell which kernels
// these are, so the code itself is searched.
#pragma once

#include <elf.h>

#include <cstring>
#include <set>
#include <string>
#include <string_view>

namespace artifact_loader {

class EarlyReleases {
 public:
  explicit EarlyReleases(std::string_view image) {
    if (image.substr(0, SELFMAG) == ELFMAG) {
      any_ = !read_cubin(image);
    } else {
      const bool is_ptx = image.substr(0, kFatbinMagic.size()) != kFatbinMagic;
      any_ = !is_ptx || image.find("launch_dependents") != image.npos;
    }
  }

  // This is also true where the image does not show it, as for a fatbin, which may be compressed.
  bool possible_in(const std::string& symbol) const { return any_ || symbols_.count(symbol); }

 private:
  static constexpr std::string_view kFatbinMagic = "\x50\xed\x55\xba";
  static constexpr std::string_view kCode = ".text.", kParameters = ".nv.constant0.";
  // The encoding is undocumented. It was read from compiled kernels, for sm_90 to this chip.
  static constexpr unsigned kLastKnownChip = 121, kPreexit = 0x82d, kOpcodeMask = 0xfff;
  static constexpr size_t kInstructionBytes = 16;

  template <typename Record>
  static bool read(std::string_view image, uint64_t at, Record& record) {
    if (at > image.size() || image.size() - at < sizeof record) return false;
    return std::memcpy(&record, image.data() + at, sizeof record);
  }

  static bool has_preexit(std::string_view code) {
    uint16_t word;
    for (size_t at = 0; read(code, at, word); at += kInstructionBytes) {
      if ((word & kOpcodeMask) == kPreexit) return true;
    }
    return false;
  }

  // Returns false if it cannot tell the kernels apart.
  bool read_cubin(std::string_view image) {
    Elf64_Ehdr header;
    Elf64_Shdr names, section;
    const auto read_section = [&](size_t index, Elf64_Shdr& out) {
      return read(image, header.e_shoff + index * sizeof out, out);
    };
    if (!read(image, 0, header) || !header.e_shnum || !read_section(header.e_shstrndx, names)) {
      return false;
    }
    const unsigned chip = header.e_flags >> (header.e_ident[EI_ABIVERSION] > 7 ? 8 : 0) & 0xff;
    if (chip > kLastKnownChip) return false;
    std::set<std::string_view> kernels;
    for (size_t index = 0; index < header.e_shnum; ++index) {
      if (!read_section(index, section)) return false;
      const uint64_t name_at = names.sh_offset + section.sh_name;
      if (name_at > image.size()) return false;
      const std::string_view name = image.substr(name_at, image.find('\0', name_at) - name_at);
      if (name.substr(0, kParameters.size()) == kParameters) {
        kernels.insert(name.substr(kParameters.size()));
      } else if (name.substr(0, kCode.size()) == kCode) {
        if (section.sh_offset > image.size()) return false;
        if (has_preexit(image.substr(section.sh_offset, section.sh_size))) {
          symbols_.emplace(name.substr(kCode.size()));
        }
      }
    }
    for (const std::string& symbol : symbols_) {
      if (!kernels.count(symbol)) return false;  // Any kernel may call a device function.
    }
    return true;
  }

  bool any_;
  std::set<std::string> symbols_;
};

}  // namespace artifact_loader
