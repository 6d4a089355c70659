/* JSON Schema's formats. Each pattern matches only valid texts, though not every one of those. */
#include "grammar/compiler.h"

#define HEX "[0-9a-fA-F]"

#define YEAR "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
#define FOURTH "(0[48]|[2468][048]|[13579][26])"
#define DAY "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" DAY "|([0-9]{2}" FOURTH "|" FOURTH "00)-02-29)"
#define MINUTE "([01][0-9]|2[0-3]):[0-5][0-9]"
#define TIME MINUTE ":[0-5][0-9](\\.[0-9]{1,9})?(Z|[+-]" MINUTE ")"
#define COUNT "[0-9]{1,5}"
#define HOURS "T(" COUNT "H(" COUNT "M(" COUNT "S)?)?|" COUNT "M(" COUNT "S)?|" COUNT "S)"
#define DAYS "(" COUNT "Y(" COUNT "M(" COUNT "D)?)?|" COUNT "M(" COUNT "D)?|" COUNT "D)"

#define LABEL "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
/* Two hyphens in a label's third and fourth places would promise Punycode. */
#define HOSTNAME "(?=.{1,253}$)(?!(.*\\.)?[^.]{2}--)" LABEL "(\\." LABEL ")*"
#define ATOM "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
#define EMAIL ATOM "(\\." ATOM ")*@([A-Za-z0-9]+(-[A-Za-z0-9]+)*\\.)+[A-Za-z]{2,24}"

#define OCTET "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define H16 HEX "{1,4}"
#define GROUPS(most) "(" H16 "(:" H16 "){0," #most "})?"
#define IPV6                                                                              \
    "((" H16 ":){7}" H16 "|::" GROUPS(6) "|" H16 "::" GROUPS(5) "|(" H16 ":){2}:" GROUPS( \
        4) "|(" H16                                                                       \
           ":){3}:" GROUPS(3) "|(" H16 ":){4}:" GROUPS(2) "|(" H16 ":){5}:" GROUPS(       \
               1) "|(" H16 ":){6}:" GROUPS(0) "|(" H16 ":){7}:|::(ffff:)?" IPV4 ")"

#define IPV4_INTERFACE IPV4 "(/([12]?[0-9]|3[0-2]))?"
#define IPV6_INTERFACE IPV6 "(/([1-9]?[0-9]|1[01][0-9]|12[0-8]))?"

#define URI_TEXT(more) "([A-Za-z0-9._~!$&'()*+,;=" more "-]|%" HEX HEX ")"
#define SEGMENTS "(/" URI_TEXT(":@") "*)*"
#define AUTHORITY \
    "//(" URI_TEXT(":") "*@)?(" URI_TEXT("") "*|\\[" IPV6 "\\])(:[0-9]{0,5})?" SEGMENTS
#define QUERY "(\\?" URI_TEXT(":@/?") "*)?(#" URI_TEXT(":@/?") "*)?"
#define URI "[A-Za-z][A-Za-z0-9+.-]*:(" AUTHORITY "|/?(" URI_TEXT(":@") "+" SEGMENTS ")?)" QUERY
#define RELATIVE \
    "(" AUTHORITY "|/(" URI_TEXT(":@") "+" SEGMENTS ")?|(" URI_TEXT("@") "+" SEGMENTS ")?)" QUERY

#define POINTER "(/([^/~]|~[01])*)*"
#define UUID(version, variant) \
    HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"

const char *isb_format_pattern(const char *format)
{
    static const char *const patterns[][2] = {
        {"date", DATE},
        {"time", TIME},
        {"date-time", DATE "T" TIME},
        {"duration", "P(" DAYS "(" HOURS ")?|" HOURS "|" COUNT "W)"},
        {"email", EMAIL},
        {"idn-email", EMAIL},
        {"hostname", HOSTNAME},
        {"idn-hostname", HOSTNAME},
        {"ipv4", IPV4},
        {"ipv6", IPV6},
        {"uri", URI},
        {"iri", URI},
        {"uri-reference", URI "|" RELATIVE},
        {"iri-reference", URI "|" RELATIVE},
        {"uri-template",
         "([A-Za-z0-9._~!$&()*+,;=:@/?#-]|%" HEX HEX "|\\{[+#./;?&]?\\w+\\*?(,\\w+\\*?)*\\})*"},
        {"json-pointer", POINTER},
        {"relative-json-pointer", "(0|[1-9][0-9]*)(#|" POINTER ")"},
        {"uuid", UUID(HEX, HEX)},
        /* Pydantic's own. */
        {"uuid1", UUID("1", "[89abAB]")},
        {"uuid3", UUID("3", "[89abAB]")},
        {"uuid4", UUID("4", "[89abAB]")},
        {"uuid5", UUID("5", "[89abAB]")},
        {"uuid6", UUID("6", "[89abAB]")},
        {"uuid7", UUID("7", "[89abAB]")},
        {"uuid8", UUID("8", "[89abAB]")},
        {"ipv4interface", IPV4_INTERFACE},
        {"ipv6interface", IPV6_INTERFACE},
        {"ipvanyinterface", IPV4_INTERFACE "|" IPV6_INTERFACE},
        {"fraction", "-?[0-9]{1,30}(\\.[0-9]{1,30}|/[1-9][0-9]{0,29})?"},
        {"ipvanyaddress", IPV4 "|" IPV6},
        {"base64", "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"},
    };
    for (size_t i = 0; i < ISB_COUNT(patterns); i++)
        if (strcmp(format, patterns[i][0]) == 0)
            return patterns[i][1];
    return NULL;
}
