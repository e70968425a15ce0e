// E2B's JavaScript SDKs against the server that test_other_sdks.py names in the environment.

const assert = require('node:assert/strict')
const fs = require('node:fs')
const { test } = require('node:test')
const e2b = require('e2b')
const interpreter = require('@e2b/code-interpreter')

for (const name of ['E2B_API_URL', 'E2B_SANDBOX_URL']) {
  assert.match(process.env[name], /^http:\/\/127\.0\.0\.1:/)
}
// Enough for a busy machine that emulates its KVM.
const timeoutMs = 300_000
const patient = { timeoutMs: 3_000_000, requestTimeoutMs: timeoutMs }
const metadata = { 'j s': 'a&b=100%+é' }

async function eventually(condition) {
  for (const end = Date.now() + timeoutMs; !(await condition()); ) {
    assert.ok(Date.now() < end, 'the condition never held')
    await new Promise((resolve) => setTimeout(resolve, 100))
  }
}

test('one sandbox', async (t) => {
  const sandbox = await e2b.Sandbox.create({ ...patient, metadata, envs: { A: 'b' } })
  const { commands, files, pty } = sandbox

  await t.test('commands', async () => {
    assert.equal((await commands.run('echo $A $USER', { timeoutMs })).stdout, 'b user\n')
    await assert.rejects(commands.run('exit 3', { timeoutMs }), { exitCode: 3 })
    await assert.rejects(commands.run('sleep 1d', { timeoutMs: 1000 }), e2b.TimeoutError)
    const cat = await commands.run('cat', { background: true, stdin: true, timeoutMs })
    const second = await commands.connect(cat.pid, { timeoutMs })
    assert.ok((await commands.list()).some((it) => it.pid === cat.pid))
    await commands.sendStdin(cat.pid, 'é')
    await commands.closeStdin(cat.pid)
    assert.deepEqual([(await cat.wait()).stdout, (await second.wait()).stdout], ['é', 'é'])
    assert.equal(await commands.kill(cat.pid), false)
  })

  await t.test('a terminal', async () => {
    let output = ''
    const onData = (bytes) => void (output += Buffer.from(bytes))
    const terminal = await pty.create({ cols: 70, rows: 20, onData, timeoutMs })
    await pty.resize(terminal.pid, { cols: 90, rows: 30 })
    await pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
    await terminal.wait()
    assert.match(output, /30 90/)
  })

  await t.test('files', async () => {
    assert.deepEqual([await files.makeDir('d'), await files.makeDir('d')], [true, false])
    const events = []
    const options = { includeEntry: true, timeoutMs }
    const watch = await files.watchDir('d', (event) => void events.push(event), options)
    await files.write([{ path: 'd/a', data: 'one' }, { path: 'd/b/%41 é', data: new Blob(['two']) }])
    await eventually(() => events.some((it) => it.name === 'b' && it.entry.type === 'dir'))
    await watch.stop()
    await files.write('d/c', new Blob(['three']).stream(), { gzip: true })
    assert.equal((await files.rename('d/c', 'd/e')).size, 5)
    const names = (await files.list('d', { depth: 2 })).map((it) => it.name)
    assert.deepEqual(names, ['a', 'b', '%41 é', 'e'])
    assert.equal(await files.read('d/b/%41 é'), 'two')
    assert.equal(await (await fetch(await sandbox.downloadUrl('d/e'))).text(), 'three')
    await files.remove('d')
    await assert.rejects(files.getInfo('d'), e2b.FileNotFoundError)
  })

  await t.test('its life', async () => {
    const listed = await e2b.Sandbox.list({ query: { metadata } }).nextItems()
    assert.deepEqual(listed.map((it) => it.sandboxId), [sandbox.sandboxId])
    await sandbox.setTimeout(4_000_000)
    assert.ok((await sandbox.getInfo()).endAt > listed[0].endAt)
    assert.ok((await sandbox.getMetrics())[0].memUsed > 0)
    await files.write('kept', 'yes')
    assert.deepEqual([await sandbox.pause(), await sandbox.pause()], [true, false])
    const again = await e2b.Sandbox.connect(sandbox.sandboxId, patient)
    const [fork] = await again.fork(patient)
    assert.equal(await fork.files.read('kept'), 'yes')
    await Promise.all([fork.kill(), sandbox.kill()])
    assert.equal(await sandbox.isRunning(), false)
    await assert.rejects(sandbox.getInfo(), e2b.SandboxNotFoundError)
  })
})

test('the code interpreter', async () => {
  const sandbox = await interpreter.Sandbox.create('base', patient)
  const context = await sandbox.createCodeContext({ cwd: '/tmp' })
  const run = (code, options) => sandbox.runCode(code, { context, timeoutMs, ...options })
  const first = await run('import os; x = 6; print(os.getcwd(), "\\u2028é"); x * 7')
  assert.deepEqual([first.logs.stdout.join(''), first.text], ['/tmp \u2028é\n', '42'])
  await assert.rejects(run('import time; time.sleep(9999)', { timeoutMs: 1000 }), e2b.TimeoutError)
  assert.equal((await run('x')).text, '6')
  await sandbox.restartCodeContext(context)
  assert.equal((await run('x')).error.name, 'NameError')
  await sandbox.removeCodeContext(context)
  assert.deepEqual((await sandbox.listCodeContexts()).map((it) => it.id), ['default'])
  await sandbox.kill()
})

test('a build', async () => {
  fs.writeFileSync('note', 'copied')
  const template = e2b.Template({ fileContextPath: '.' }).fromImage('tiny').copy('note', '/srv/')
  const built = await e2b.Template.build(template, 'from-js', { cpuCount: 1, memoryMB: 128 })
  const sandbox = await e2b.Sandbox.create('from-js', patient)
  assert.equal(await sandbox.files.read('/srv/note'), 'copied')
  await sandbox.kill()
  assert.ok(await e2b.Sandbox.deleteSnapshot(built.templateId))
})
