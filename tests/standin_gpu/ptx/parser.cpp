// Reads the PTX that Triton emits: one entry, with every function inlined.
#include <sstream>

#include "block.h"

namespace {

using std::string;
constexpr size_t npos = string::npos;

bool starts_with(const string& text, const char* prefix) { return text.rfind(prefix, 0) == 0; }

string trim(const string& text) {
  size_t first = text.find_first_not_of(" \t\n");
  return first == npos ? "" : text.substr(first, text.find_last_not_of(" \t\n") - first + 1);
}

string between(const string& text, char open, char close) {
  size_t first = text.find(open) + 1;
  return text.substr(first, text.rfind(close) - first);
}

// Not within braces or parentheses.
std::vector<string> split(const string& text, char separator) {
  std::vector<string> pieces(1);
  int depth = 0;
  for (char c : text) {
    depth += (c == '{' || c == '(') - (c == '}' || c == ')');
    if (c == separator && depth == 0)
      pieces.emplace_back();
    else
      pieces.back() += c;
  }
  for (auto& piece : pieces) piece = trim(piece);
  if (pieces.back().empty()) pieces.pop_back();
  return pieces;
}

string without_comments_and_debugging(const string& source) {
  std::istringstream lines(source);
  string kept;
  for (string line; getline(lines, line);) {
    line = trim(line.substr(0, line.find("//")));
    std::replace(line.begin(), line.end(), '\t', ' ');
    if (starts_with(line, ".section")) break;
    if (!starts_with(line, ".loc ") && !starts_with(line, ".file")) kept += line + "\n";
  }
  return kept;
}

Type type_named(const string& name) {
  static const std::map<char, Kind> kinds = {
      {'b', Kind::untyped}, {'s', Kind::signed_}, {'u', Kind::unsigned_}, {'f', Kind::ieee}};
  int count = name.find("x2") == npos ? 1 : 2;
  if (name == "pred") return {Kind::predicate, 1};
  if (name == "tf32") return {Kind::tf32, 32};
  if (starts_with(name, "bf16")) return {Kind::bfloat, 16, count};
  if (kinds.count(name[0]) && isdigit(name[1])) return {kinds.at(name[0]), atoi(&name[1]), count};
  return {};
}

Space space_named(const string& name) {
  if (starts_with(name, "shared")) return Space::shared;
  if (starts_with(name, "param")) return Space::parameter;
  if (name == "global" || name == "const") return Space::global;
  return name == "local" ? Space::local : Space::generic;
}

u64 immediate(const string& text) {
  bool is_float = text.size() > 2 && text[0] == '0' && strchr("fFdD", text[1]);
  return is_float ? strtoull(&text[2], nullptr, 16) : strtoull(text.c_str(), nullptr, 0);
}

// Such as ".global .align 4 .b32 table[6]".
struct Declaration {
  string name;
  int element_bytes = 1, elements = 1;

  explicit Declaration(const string& text) {
    size_t bracket = text.find('[');
    if (bracket != npos) elements = atoi(&text[bracket + 1]);
    for (auto& word : split(text.substr(0, bracket), ' ')) {
      if (word.size() > 1 && word[0] == '.')
        element_bytes = std::max(element_bytes, type_named(word.substr(1)).bits / 8);
      name = word;
    }
  }
  int bytes() const { return element_bytes * elements; }
};

void choose_handler(Instruction& instruction) {
  for (auto find : {collective_handler, matrix_handler})
    if ((instruction.run = find(instruction))) {
      instruction.is_collective = true;
      return;
    }
  for (auto find :
       {control_handler, memory_handler, conversion_handler, float_handler, integer_handler})
    if ((instruction.run = find(instruction))) return;
}

class Parser {
 public:
  explicit Parser(const string& text) : source(without_comments_and_debugging(text)) {}

  Kernel parse() {
    size_t entry = source.find(".entry ") + 7, open = source.find('(', entry);
    size_t close = source.find(')', open), body = source.find('{', close);
    kernel.name = trim(source.substr(entry, open - entry));
    for (size_t at = 0; (at = source.find("\n.global ", at)) < entry; at++)
      define_global(source.substr(at, source.find(';', at) - at));
    for (auto& text : split(source.substr(open + 1, close - open - 1), ',')) {
      Declaration parameter(text);
      symbols[parameter.name] = 8 * kernel.parameter_bytes.size();
      kernel.parameter_bytes.push_back(parameter.bytes());
    }
    if (size_t at = source.find(".reqntid", close); at < body)
      kernel.threads = atoi(&source[at + 8]);
    parse_body(body + 1);
    for (auto& [number, label] : branches) kernel.code[number].target = labels.at(label);
    return kernel;
  }

 private:
  string source;
  Kernel kernel;
  std::map<string, u64> symbols = {{"global_smem", SHARED_START}};
  std::map<string, int> labels;
  std::map<int, string> branches;

  void define_global(const string& text) {
    Declaration global(text);
    u8* memory = static_cast<u8*>(calloc(global.bytes() + 16, 1));
    allocations[symbols[global.name] = u64(memory)] = global.bytes();
    if (text.find('{') == npos) return;
    for (auto& element : split(between(text, '{', '}'), ',')) {
      u64 value = immediate(element);
      memcpy(memory, &value, global.element_bytes);
      memory += global.element_bytes;
    }
  }

  void parse_body(size_t at) {
    for (int depth = 1; depth > 0;) {
      char c = source.at(at);
      if (isspace(c) || strchr(";{}", c)) {
        depth += (c == '{') - (c == '}');
        at++;
        continue;
      }
      size_t end = at;
      while (isalnum(source[end]) || source[end] == '_' || source[end] == '$') end++;
      if (source[end] == ':') {
        labels[source.substr(at, end - at)] = kernel.code.size();
      } else {
        end = source.find(';', at);
        string statement = source.substr(at, end - at);
        std::replace(statement.begin(), statement.end(), '\n', ' ');
        c == '.' ? parse_directive(statement) : parse_instruction(statement);
      }
      at = end + 1;
    }
  }

  void parse_directive(const string& text) {
    if (starts_with(text, ".local")) {
      Declaration local(text);
      symbols[local.name] = kernel.local_bytes;
      kernel.local_bytes += (local.bytes() + 15) & ~15;
    } else if (starts_with(text, ".param")) {  // of a call to __assertfail, which reads none
      symbols[Declaration(text).name] = 8 * kernel.parameter_bytes.size();
    }
  }

  void parse_instruction(string text) {
    Instruction instruction;
    instruction.text = text;
    if (text[0] == '@') {
      size_t first = 1 + (instruction.guard_is_negated = text[1] == '!'), end = text.find(' ');
      instruction.guard = register_named(text.substr(first, end - first));
      text = trim(text.substr(end));
    }
    size_t end = std::min(text.find_first_of(" {"), text.size());
    parse_name(instruction, text.substr(0, end));
    if (instruction.opcode == "bra")
      branches[kernel.code.size()] = trim(text.substr(end));
    else if (instruction.opcode != "call")
      for (auto& operand : split(text.substr(end), ',')) parse_operand(instruction, operand);
    bool negates_an_operand = text.find('!') != npos;
    if (!negates_an_operand) choose_handler(instruction);
    if (!instruction.run) instruction.run = [](Step& step) { step.refuse(); };
    kernel.code.push_back(std::move(instruction));
  }

  static void parse_name(Instruction& instruction, const string& name) {
    auto words = split(name, '.');
    instruction.opcode = words[0];
    instruction.modifiers.assign(words.begin() + 1, words.end());
    for (auto& modifier : instruction.modifiers) {
      if (Type type = type_named(modifier); type.bits) instruction.types.push_back(type);
      if (instruction.space == Space::generic) instruction.space = space_named(modifier);
      if (modifier == "rz" || modifier == "rzi") instruction.rounding = FE_TOWARDZERO;
      if (modifier == "rm" || modifier == "rmi") instruction.rounding = FE_DOWNWARD;
      if (modifier == "rp" || modifier == "rpi") instruction.rounding = FE_UPWARD;
    }
    instruction.flushes = instruction.has("ftz");
    instruction.saturates = instruction.has("sat");
  }

  void parse_operand(Instruction& instruction, string text) {
    if (text[0] == '[') {
      auto terms = split(between(text, '[', ']'), '+');
      instruction.offsets.push_back(terms.size() > 1 ? immediate(terms[1]) : 0);
      text = terms[0];
    }
    auto& registers = instruction.operands.emplace_back();
    for (auto& name : text[0] == '{' ? split(between(text, '{', '}'), ',') : split(text, '|'))
      registers.push_back(register_named(name));
  }

  int register_named(const string& name) {
    auto [entry, is_new] = kernel.registers.emplace(name, kernel.registers.size());
    if (is_new && (isdigit(name[0]) || name[0] == '-'))
      kernel.constants.emplace_back(entry->second, immediate(name));
    else if (is_new && symbols.count(name))
      kernel.constants.emplace_back(entry->second, symbols[name]);
    return entry->second;
  }
};

}  // namespace

Kernel parse_ptx(const std::string& source) { return Parser(source).parse(); }
