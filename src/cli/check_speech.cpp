// `sluice check` for Whisper.
#include <fmt/format.h>

#include <boost/beast/core/detail/base64.hpp>

#include "api/writer.h"
#include "cli/check.h"
#include "llm/async_llm.h"
#include "text/utf8.h"

namespace sluice::cli {
namespace {

// "This is a test.", spoken by espeak-ng, as Ogg Opus in base64.
constexpr std::string_view kRecording =
    "T2dnUwACAAAAAAAAAAD09BBeAAAAAJOjU6cBE09wdXNIZWFkAQE4AYA+AAAAAABPZ2dTAAAAAAAAAAAAAPT0EF4BAAAAQavmYgT/"
    "//8aT3B1c1RhZ3MLAAAAbGlib3B1cyAxLjQAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"
    "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"
    "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"
    "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"
    "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"
    "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"
    "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"
    "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"
    "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"
    "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"
    "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAABPZ2dTAADAtwAAAAAAAPT0EF4CAAAA83xpDzEPMzY2"
    "QDcnPDI9MS87Oyc4Nzo5PTEhIhQUKDUuOjooKzonMTM1LzQzQjg3KSM7OyIPSACchKZoIAF1pB0tjhtQSIJ9b7LEZXV+MIRaeCmB"
    "wCH9V0QzhcWxwZGjkNOVfS1fZ/sTShgXCf96hCKZNMuRZAjISIKwsCvZ5bKGYnb/+z03NFOY5SbZwDn1/zFlhI8YIB2ebp0/Wo/a"
    "hXisL7XSDYwTdnPdGhoYSIMLMOqXYmYAtdPSm26DwxDZMacFlHCcZVJ0cF/FELR0kCLNrWlnqWPLvPa9yZ7sgeXObZaASKVNSb+a"
    "gBGlgYIt3Yfvr11Bj/73Tw0JUlRYC6bePeB9AcigN3aSr0oz4tGYn0WRFHnLlOYRZS+uaexvlSj/1Eins8z/pEAcSBLheCrEXIR1"
    "j1cdwMmrzSEdFmrrzQc3ectons8ht+eLHoL/5nTCWkFw8ngFExZIpfgp+DidW2QX60BT0np06g9TyJgniw1130nH95v2gS7n1zxX"
    "GvRIgxHIkqgVAW220+wkSkN1Z4onrEKpnoe4hPYgDfuA0x1Po36Fdo7EzqTpffHi3KgmjeM2MV2TV6eML4BIk8QWX6KIaTMZvo0I"
    "w3xmcJDvozdyPzhKwK3ZqJA+eEtHfAnbggvN51MVot17OnURYEiUMbys5+mhL31ioF1e04KJA5NeEW6DzMME6rKjKHMf+SCuXw+F"
    "iuYJGiVwoZojsmO2Fcnuy5iRfatznpxIlOioJuwZOsM0e+99ILJddV1Yo0wuHCqu0JG9JZVLIMflsAFDDNml+lkKoMY02ltASITS"
    "Yq1ltNRf2lO9xdpzzscspIWKcgoPcOuzD+EbemfJChHhws3eeNkc8D/kaIBIsUr2iJiFHtxIE07UDh9T5LncQNFLTo11x2Qh5krG"
    "i24zCNOJEZkjY5kn9mzC6G8hcTmeQmfd3w07UkipYag0b/f8pgX6lJBbI+nMKm4CaVHZVSJIH6Ya2R5NhrM3ATkMFp9blc46FzyR"
    "jOG1xRewdENGEAb+SKdNWOs450OA8la0liFWgIxWnYZlkmrO9pFUIQ8e9UQzeTgqq2nwSKYExpbNnm7iMZUxEofuTNXK9TtWPTXM"
    "UMOiaZbrGPfKX9alEEqC8G9PB478p9qv3+gflS+9r8hIkYrGr4HKrM3Jpusr2unBrSRReEbsyRTTBVaXOKrEDDWt/jy3ZaF2dK0/"
    "DTCtDb7iQfLBzBGqSL7/w6BECWHrU622uQguoVRRtVmVQ6mbFmQv4w9tP5ycInIzzUBmPHmfQZNdgNE1apaAQZ6Ee3cszEi+9pJh"
    "JF4iItTYBnHAkBKCsrUqHHMPYH2Dqlk09ajwble/5sB2dmks/Aq+KVekhQs50Jc6Q4WRNUiqmh665wu786P6vJWpnzxhJyUJxhC7"
    "oeB7JxUeEA4Yhw2nzhXzMf5i0nVwXXxZVOuFTDgLpKJCnxTzXpBIp+xvcwXvOq40noDkSvd4esFWa2KrqxblDMqnC39SPfNrD9x7"
    "E0H5+y1dIC72+jmASKeBCWnNw3L1peaPsxRX3LMEa2jJs1qwl72qaOgvr2ssSL4lqHKaQ/NWcYDH28oW4IFw59KxsZMwMffpv8Sn"
    "NNEWl0gjswHV6F9U8WjFqB8zMugKhO6gSAfBorCHuLpqMVkADmFEiWuXszBIgRfURbk+Mu0LPqc4YLRrN5qtowPs/woipi2rVQzM"
    "aALMxChyOg8gSJI57WKVWj+9W4B/0dy7tatAi2IpMiMF8oG4ebHtCx9qFQR0RuRhE47TywGNRLewtRmHwSRIhIDdJ4N0RdtKdoyv"
    "RsF8X15F8BZZ6XXktR7mwm7dUFNf3nhYexU6asDqBWbgSKja6AzWx9SgOxc4+Zly93j9aVAt4xesLQBZGSBuIRUk2Z9FEqWFt9ip"
    "UEEZrOLXhcY8Qhf7BNDngEipqOxjfVR0hWaMaQ/VkdBqVfBbS+Hw902uRBqVOCKYD/qoznso7AkzPXACD7A6PZU64bK0hnjbCSRI"
    "qrhF7bhgIGSHFRF+MDawbb/FCxQdrXMNkQxjVjk3JjD8xYq3T71ISKq9AJu+HNbZPXkafjgCwqaG/njp7EkDXnRhgpXz+FbPV1dA"
    "Aaqpcx/gP0iqtk1kx8QR5YqoNHhYa8bWmB6T4bOGEO/II9Xu513WH2IbPbkqSlPyqO/14MpWpAm8DR4xyHYRhsBIqU1DpwyaZ/L1"
    "mNF5/Nrd3sona1VcEblpjCPJPKIxAGkwPcYPgfxIqFdu2y+FcXB7pID5vXj7rBqDgMbNYuKZezXqND384zUvwbhjUViCRS7t9IwX"
    "VpvFSKj9VXNg+o6SPUjkfypPCoCNDTOQtoH+u+XeerxOEgApvk0yFQdGwcJpIcL12+zbZ+uASKYDUnMYM/mFywgV58J7sr4kahdr"
    "xtxmEgVcA0Y2GxQ3mX5xCimfRvDcGBKAPnZvEl0eB/BIpXjNZUq4Touofq27OPdCNgW77q1PiXKRWeSoUDOpmkE3tiHtSJoCQfT8"
    "oE3w4Eiki+yiqSX3iqG5RlyXaD94Bx7c5R3H4Xf7EfeQqBFiugbdBoDrxAQUR2ou3pz4C1yVldBInMPxlTbMKY+dVNL4rW7r2ltb"
    "azqlaJQZ8A5i3g45d1wdSk92NCo4crEtl6eGa4Gib0BIkhq1Z950eTA9Gmh45WYlqPCzv7tAGoulzUWG9YD9JpRiKLz3wIs/a+jQ"
    "LIvQKiaHL+1Ra/32Y7wa9uejzDpd/AhIkyjFG/77hjHMcZNso05ISlhKUDKOfLH/xBvTL+oUq5wIKaIVnp45wZyk1lSPIg1RW3Mh"
    "8dphYEiTFi2kljvRe1QJBmrnH/6mpgPQ8k8abeNzjjwh8HYF//l/GKzEP8cUmYo328SlXIpjJJIDVMBIhAiin0Hiw4Hi/4oX9ESh"
    "p6XljyYAdqHIzNtF22mx9EC/gzMunOb10EiB2vBVHTU1xY/TGt0Lradh2dxtSRl/TEKB2Gn+/Dxw72fJSIPGi1tTEtrjEHGdR90S"
    "aGizJB4nO/+5BnBVFgYv1luRgXvoOwQY2lndBxRPWhV8NChXLab3L0qpjytIku+YDSPkLxKvo1dhB0YFH03H65h/6nPynG8/Y6Eo"
    "holiFxXFoAGmEo0ld5w42jiRnCr6D9y5BLTagEiDdJcEAN+tuuBU0iPQ/i0xISCL3vRS8GeExo9gASwthlRILnsAWQL2J9w0rrdj"
    "jYBPZ2dTAAS9AgEAAAAAAPT0EF4DAAAAOyL51xQSEhARDg0NDhAVERUUEgkICAgICEgKWeer1n8jRdGlVibT8xmAzEgJnKTFI0Fp"
    "U7fR/XY7SlEOYEgJU6C91n87zbm84AYt51NICLakxSNAdWqsWjmXbPkK8EgIuxO55G8bqA83TcmASAiflslPEIvapkz0KEgH1RO5"
    "e/Im50quI0VIB9UTxIi4BydbyT4AwEgH0KTFJdBfrzoqGsKHdxhIB9CkxVQIDBoqgVJLVFADnoQzk6BIB9CkxVL+F9SnIKmu79xq"
    "T0gH0KTFJ0TuraxebZgntWsghGcZokgH0KTFJ0TkAyd+YdsOnFR9ks+ASAfVGXe6BDmWqOrSp2Ma0CIuSAfJecU0+sAmSAfJecjJ"
    "V8BIB8l5yMlXwEgHyXnIyVfASAfJecjJV8BIB8l5yMlXwA==";

TranscriptionOutput transcribe(LLM& llm) {
  namespace base64 = boost::beast::detail::base64;
  std::string file(base64::decoded_size(kRecording.size()), '\0');
  file.resize(base64::decode(file.data(), kRecording.data(), kRecording.size()).first);
  return llm.transcribe({.file = file, .segment_scores = true, .sampling = {.max_tokens = 32}});
}

Finding transcription(LLM& llm) {
  const TranscriptionOutput output = transcribe(llm);
  return judge(text::lower_case(output.text).find("test") != std::string::npos,
               fmt::format("a synthetic voice that says \"This is a test\": {}", api::excerpt(output.text)));
}

Finding repetition(LLM& llm) {
  const TranscriptionOutput first = transcribe(llm);
  const TranscriptionOutput second = transcribe(llm);
  const auto logprob = &TranscriptionSegment::avg_logprob;
  const bool same =
      first.text == second.text && std::ranges::equal(first.segments, second.segments, {}, logprob, logprob);
  return judge(same,
               fmt::format("the text and logprobs of two runs are {}", same ? "identical" : "different"));
}

Finding speed(LLM& llm) {
  const llm::Clock::time_point start = llm::Clock::now();
  const int tokens = transcribe(llm).output_tokens;
  return {Verdict::kPassed, fmt::format("{:.2f} s for one window and {} tokens",
                                        llm::seconds(llm::Clock::now() - start), tokens)};
}

}  // namespace

std::vector<Check> speech_checks(LLM& llm) {
  return {{"transcription", [&llm] { return transcription(llm); }},
          {"repetition", [&llm] { return repetition(llm); }},
          {"speed", [&llm] { return speed(llm); }}};
}

}  // namespace sluice::cli
