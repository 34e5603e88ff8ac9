"""Replies, and what the chat page must show for them."""

import random


def code(language, text):
    bar = f'<div class="row"><span>{language}</span><button class="quiet copy">Copy</button></div>'
    return f'<div class="code">{bar}<pre><code>{text}</code></pre></div>'


def table(*row):
    head, cells = "<th>h</th>" * len(row), "".join(f"<td>{cell}</td>" for cell in row)
    return f'<div class="table"><table><thead><tr>{head}</tr></thead><tbody><tr>{cells}</tr></tbody></table></div>'


MARKDOWN = {
    "# One\n### Three ##\n#tag\n\n---": "<h1>One</h1><h3>Three</h3><p>#tag</p><hr>",
    "*a* **b** ***c*** ~~d~~": "<p><em>a</em> <strong>b</strong> <em><strong>c</strong></em> <del>d</del></p>",
    "**a (*b*)**\n**注意：**这里": "<p><strong>a (<em>b</em>)</strong><br><strong>注意：</strong>这里</p>",
    r"snake_case_name, 2 * 3 * 4, \*a\*, **open": "<p>snake_case_name, 2 * 3 * 4, *a*, **open</p>",
    "`*a*` `` ` `` `open": "<p><code>*a*</code> <code>`</code> `open</p>",
    "[a](http://a.test/b_(c)) [m](mailto:m@a.test) [r](/health) x[0]": (
        '<p><a href="http://a.test/b_(c)">a</a> <a href="mailto:m@a.test">m</a> [r](/health) x[0]</p>'
    ),
    'Go![a](http://a.test "b")': '<p>Go!<a href="http://a.test" title="b">a</a></p>',
    "见https://a.test/b_c_d。": '<p>见<a href="https://a.test/b_c_d">https://a.test/b_c_d</a>。</p>',
    "a\n\nb\n\n3. c\n  - d\n    - e\n\n4. f\n\ng": (
        '<p>a</p><p>b</p><ol start="3"><li><p>c</p><ul><li><p>d</p><ul><li><p>e</p></li></ul></li></ul></li>'
        "<li><p>f</p></li></ol><p>g</p>"
    ),
    "3. a\n7) b\n\nc\n+ d\n- e": (
        '<ol start="3"><li><p>a</p></li><li value="7" class="parenthesis"><p>b</p></li></ol><p>c</p>'
        '<ul><li class="plus"><p>d</p></li><li class="minus"><p>e</p></li></ul>'
    ),
    "> a\r\n> > b\r\n\r\nc": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><p>c</p>",
    "t\n| a | b |\n|---|--:|\n| `x\\|y` | 2 |": (
        '<p>t</p><div class="table"><table><thead><tr><th>a</th><th class="right">b</th></tr></thead>'
        '<tbody><tr><td><code>x|y</code></td><td class="right">2</td></tr></tbody></table></div>'
    ),
    "|h|h|h|h|h|\n|-|-|-|-|-|\n| `a || b` | $|x|$ | a<br>b | <br> | use <br> here |": table(
        "<code>a || b</code>", "$|x|$", "a<br>b", "&lt;br&gt;", "use &lt;br&gt; here"
    ),
    "````md\n```\n# a\n```\n````\nb": code("md", "```\n# a\n```") + "<p>b</p>",
    "- a\n  ```\n  if b:\n\n      c\n  ```": "<ul><li><p>a</p>" + code("", "if b:\n\n    c") + "</li></ul>",
    "a\n\n    def f(*a):\n        # b\n\n        - *c*\n\nd": (
        "<p>a</p>" + code("", "def f(*a):\n    # b\n\n    - *c*") + "<p>d</p>"
    ),
    "```py title=a.py\n\t**open**\n``": code("py title=a.py", "\t**open**"),
}

EMPHASIS = {
    "_a_ and _b c_, __d e__": "<em>a</em> and <em>b c</em>, <strong>d e</strong>",
    '(*a*), "**b**", *c.* **d**: *e*/**f**': (
        '(<em>a</em>), "<strong>b</strong>", <em>c.</em> <strong>d</strong>: <em>e</em>/<strong>f</strong>'
    ),
    "***a** b* **c *d***": "<em><strong>a</strong> b</em> <strong>c <em>d</em></strong>",
    "**2*3*4 = 24** **x**2 + 1**": "<strong>2*3*4 = 24</strong> <strong>x**2 + 1</strong>",
    "**1) a** **[0, 1)** **.NET**": "<strong>1) a</strong> <strong>[0, 1)</strong> <strong>.NET</strong>",
    "**$5** or **$6**, **$x_1$**": "<strong>$5</strong> or <strong>$6</strong>, <strong>$x_1$</strong>",
    "**__init__** *`a`* **f(x)**": "<strong>__init__</strong> <em><code>a</code></em> <strong>f(x)</strong>",
    "**Note:**a **H**yper a.**B**": "<strong>Note:</strong>a <strong>H</strong>yper a.<strong>B</strong>",
    "*a\nb* **c\nd**": "<em>a<br>b</em> <strong>c<br>d</strong>",
    "**a[0]** [*b*] *(c)* _d_.": "<strong>a[0]</strong> [<em>b</em>] <em>(c)</em> <em>d</em>.",
    "*a* or *b*, *See* (c)": "<em>a</em> or <em>b</em>, <em>See</em> (c)",
    "这是**重点**和*斜体*文字，~~删除~~了": "这是<strong>重点</strong>和<em>斜体</em>文字，<del>删除</del>了",
    "他说**“你好”**，读**《书》**吧": "他说<strong>“你好”</strong>，读<strong>《书》</strong>吧",
    "用**Python**写，AI**很好**OK": "用<strong>Python</strong>写，AI<strong>很好</strong>OK",
    "共**24**个。**步骤：**1（*注*）": "共<strong>24</strong>个。<strong>步骤：</strong>1（<em>注</em>）",
    "これは**太字**です **굵게**는": "これは<strong>太字</strong>です <strong>굵게</strong>는",
}

INLINE = r"""
2*3*4 equals 24
a*b*c
5 * 3
x**2 + y**2
(a+b)**2 + (c+d)**2
(a+b)*(c+d)*(e+f)
2**-1 * 3**-2
m[i]*m[j]*k
α*β*γ
3.*x + 4.*y
x *= 2
A* and B*
__init__
__name__ == "__main__"
obj.__dict__
__import__(m).__doc__
d['_order_']
-*- coding -*-
f(char *s, void*)
__init__.py
snake_case
_private_name
n_iter_
self._x
for _ in range(3)
(_, _)
f(*args, **kwargs)
*args and **kwargs
x**(n+1)
def g(a, *, b)
{**a, **b}
[*a, *b]
int *p = &x;
(char*)p
(*p)*(*q)
/* comment */
*.py and *.js
src/**/*.ts
**/build/**
"*glob*"
"*" or '*'
SELECT COUNT(*) FROM t
C:\Users\me\_new\*.txt
\\server\share\
.\run\[1]
\d+\.\d+\*
\(a_1 * b_1\)
\[x^* + y^*\]
$a_{i} *b* c_{j}$
\{1, 2\} \\ 50\%
x_{i} + y_{j}
$5 or $6
use <br> here
<br/>
List<int>
<div class="a">
&amp; &lt;
a < b > c
handlers[0](event)
~5 to ~10
a || b
C# and F#
长*宽*高
总价=单价*数量*折扣
计算2*3*4的值
半径**2加高**2
调用__init__方法
用户_订单_表
""".strip().split("\n")
"""Maths, code and paths as models write them without backticks. Every character of each must be shown."""

BLOCKS = [
    "42.",
    "1984. A year",
    "-",
    ">>> print(1)",
    ">= 5",
    "#include <stdio.h>",
    "* * * * * backup.sh",
    "def f(x):\n    # twice\n    y = (x\n         * 2)\n\n    return y",
    "if (a) {\n  b();\n}",
    "$$\na *b* c\n- d\n$$",
]
"""The same, for whole paragraphs."""

_WORDS = ["the", "value", "of", "is", "and", "then", "I", "naïve", "結果", "所以", "3.5", "(so)", '"it"', "don't"]


def plain_replies(seed, count):
    """Prose, with pieces of ``INLINE`` and with random formulas and names among its words."""
    rng = random.Random(seed)

    def formula(depth=2):
        if not depth:
            return rng.choice(["x", "2", "n_1", "0.5", "a[i]", "f(y)", "π"])
        text = formula(depth - 1) + rng.choice(["*", "**", " * ", " ** ", "+", " / ", "^", "<"]) + formula(depth - 1)
        return rng.choice([text, f"({text})"])

    def name():
        stem = "_".join(rng.choices(["get", "x", "MAX", "id2"], k=rng.randint(1, 3)))
        return rng.choice([stem, f"__{stem}__", f"self._{stem}", f"D:\\{stem}\\_{stem}", f"Map<{stem}>"])

    def line():
        makers = [lambda: rng.choice(_WORDS), lambda: rng.choice(INLINE), formula, name]
        pieces = (rng.choice(makers)() + rng.choice([" ", " ", ", ", ". ", "，"]) for _ in range(rng.randint(1, 8)))
        return f"So {''.join(pieces)}end"

    return ["\n".join(line() for _ in range(rng.randint(1, 3))) for _ in range(count)]
